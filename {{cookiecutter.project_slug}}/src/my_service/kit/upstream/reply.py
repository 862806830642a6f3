"""Read an upstream's body within a size limit. httpx's own readers have none."""

import zlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, cast

import httpx
from anyio.lowlevel import checkpoint_if_cancelled
from pydantic_core import from_json

from ..concurrency.deadlines import Deadline
from .errors import UpstreamError, describe
from .inflate import Inflater

_COMPRESSED = (b"gzip", b"x-gzip", b"deflate")


class Reply:
    """An upstream's response, valid until the function that it was passed to returns."""

    def __init__(
        self,
        response: httpx.Response,
        *,
        name: str,
        max_bytes: int,
        scrub: Callable[[str], str],
        idle: Deadline | None,
    ) -> None:
        self.status, self.headers = response.status_code, response.headers
        self.max_bytes = max_bytes
        self._name, self._scrub, self._idle = name, scrub, idle
        self._stream = cast(httpx.AsyncByteStream, response.stream)
        self._chunks = cast(AsyncGenerator[bytes], aiter(self._stream))
        self._progressed, self._reads = False, 0
        compressed = any(
            name.lower() == b"content-encoding" and value.lower() in _COMPRESSED
            for name, value in self.headers.raw
        )
        self._inflater = Inflater() if compressed else None

    def error(self, what: str, reason: str = "", *, transient: bool = False) -> UpstreamError:
        transient = transient and not self._progressed
        return UpstreamError(self._name, what, reason=self._scrub(reason), transient=transient)

    def progress(self) -> None:
        """Say that something useful arrived: restart the idle timeout, and rule out a retry."""
        self._progressed = True
        if self._idle is not None:
            self._idle.restart()

    def hold(self, seconds: float) -> None:
        """Leave the socket unread for up to this long, so that small pieces come out together.

        It has no effect on trio, whose transport hands over one piece at a time in any case.
        """
        if hold := getattr(self._stream, "hold", None):
            hold(seconds)

    async def receive(self) -> bytes:
        """The next piece of the body; empty at its end."""
        self._reads += 1
        # asyncio cancels a task only when it waits. If an upstream is so fast that data is always
        # ready, this one would never wait, and its timeout would never fire.
        if self._reads % 8 == 0:
            await checkpoint_if_cancelled()
        try:
            if self._inflater is None:
                return await anext(self._chunks, b"")
            while not (data := self._inflater.read()):
                await checkpoint_if_cancelled()
                if not (raw := await anext(self._chunks, b"")):
                    self._inflater.finish()
                    break
                self._inflater.feed(raw)
            return data
        except zlib.error as error:
            raise self.error("sent a damaged reply", str(error)) from None
        except Exception as error:  # Each transport lets some errors of its own through.
            raise self.error("broke off its reply", describe(error), transient=True) from None

    async def read(self) -> bytes:
        body = bytearray()
        while chunk := await self.receive():
            body += chunk
            if len(body) > self.max_bytes:
                raise self.error(f"sent a reply of more than {self.max_bytes} bytes")
        return bytes(body)

    async def json(self) -> Any:
        body = await self.read()
        if self.status == 204:
            return None
        try:
            return from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise self.error("sent a reply that is not JSON", str(error)) from None

    async def aclose(self) -> None:
        await self._chunks.aclose()
        await self._stream.aclose()
