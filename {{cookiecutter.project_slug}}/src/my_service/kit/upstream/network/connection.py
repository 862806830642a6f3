"""One open socket, with or without TLS, whose failures are httpx's errors."""

import select
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
import httpx
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSAttribute

_PIECE = 256 * 1024
BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Connection:
    def __init__(self, stream: ByteStream, proxy: httpx.Proxy | None = None) -> None:
        self.stream = stream
        self.proxy = proxy
        """Set if the other end is a proxy that reads the requests, and is not a mere tunnel."""
        self._socket = stream.extra(SocketAttribute.raw_socket)
        self._tls = stream.extra(TLSAttribute.ssl_object, None)
        self._ended = False

    async def send(self, data: bytes, timeout: float | None) -> None:
        """Raises `PeerClosed` if the other end has closed. It may have answered all the same."""
        if timeout is not None:
            with limited(timeout, httpx.WriteTimeout):
                return await self.send(data, None)
        try:
            await self.stream.send(data)
        except (*BROKEN, anyio.EndOfStream):
            raise PeerClosed from None

    async def receive(self, timeout: float | None) -> bytes:
        """What has arrived, or the next bytes to arrive. Empty once the other end has closed."""
        if timeout is not None:
            with limited(timeout, httpx.ReadTimeout):
                return await self.receive(None)
        try:
            data = b"" if self._ended else await self.stream.receive(_PIECE)
            return self._with_other_records(self._tls, data) if self._tls and data else data
        except anyio.EndOfStream:
            return b""
        except BROKEN as error:
            raise httpx.ReadError(cause_of(error)) from None

    def _with_other_records(self, tls: ssl.SSLObject, first: bytes) -> bytes:
        """anyio decrypts one TLS record for each call, and a stream has one for each event."""
        records = [first]
        with suppress(ssl.SSLWantReadError):
            while record := tls.read(_PIECE):
                records.append(record)
            self._ended = True
        return b"".join(records)

    def is_usable(self) -> bool:
        """Nothing should arrive on an idle connection. If it has, the server has closed it."""
        descriptor = self._socket.fileno()
        if self._ended or descriptor < 0:
            return False
        if sys.platform == "win32":
            return not select.select([descriptor], [], [], 0)[0]
        watch = select.poll()
        watch.register(descriptor, select.POLLIN)
        return not watch.poll(0)

    async def close(self) -> None:
        """It never waits, so a cancellation does not keep it from closing."""
        await self.stream.aclose()


class PeerClosed(Exception):
    """The other end takes no more data."""


@contextmanager
def limited(seconds: float | None, error: type[httpx.TimeoutException]) -> Iterator[None]:
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise error("timed out")


def cause_of(error: BaseException) -> str:
    """anyio's own errors have no words, but the error behind them has."""
    return str(error) or str(error.__cause__ or "the connection was closed")
