"""An httpx transport that keeps idle connections. It has no limit, so nothing queues in it."""

import ssl
from base64 import b64encode
from collections import deque
from typing import NamedTuple, Self

import anyio
import httpx
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from .connection import BROKEN, Connection, PeerClosed, cause_of, limited
from .dial import Dialer
from .environment import Proxies, default_tls
from .receiving import Incoming
from .sending import send_request

# Below the 5 s after which many servers drop an idle connection, which would race with reuse.
KEEP_ALIVE = 4.0
IF_TIME_RUNS_OUT = "if_time_runs_out"
"""An extension that we keep up to date on a request: httpx's timeout for the phase it is in."""
_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: httpx.URL) -> "Origin":
        return cls(url.scheme, url.raw_host.decode(), url.port or _PORTS.get(url.scheme, 0))


_Key = tuple[Origin, str | None]  # And the name to ask for in TLS, if that is not the host's.


class Connections(httpx.AsyncBaseTransport):
    def __init__(self, tls: ssl.SSLContext | None, proxies: Proxies, max_idle: int) -> None:
        self.tls, self._proxies = tls, proxies
        self._dialer = Dialer()
        self._idle: dict[_Key, deque[tuple[Connection, float]]] = {}
        self._room = max_idle
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, extensions = request.url, request.extensions
        key = Origin.of(url), extensions.get("sni_hostname")
        timeouts = extensions.get("timeout", {})
        connection = await self._take_idle(key)
        if connection is None:
            extensions[IF_TIME_RUNS_OUT] = httpx.ConnectTimeout
            with limited(timeouts.get("connect"), httpx.ConnectTimeout):
                connection = await self._connect(url, *key)
        extensions[IF_TIME_RUNS_OUT] = httpx.WriteTimeout
        incoming = Incoming(connection, request.method, timeouts.get("read"))
        body = Body(self, key, connection, incoming)
        try:
            target = extensions.get("target", url.raw_path)
            if connection.proxy:
                target = b"http://" + url.netloc + target
                request.headers.update(_login(connection.proxy))
            try:
                timeout = timeouts.get("write")
                body.may_be_reused = await send_request(connection, request, target, timeout)
            except PeerClosed:  # It may have said why first, such as with a 413.
                pass
            extensions[IF_TIME_RUNS_OUT] = httpx.ReadTimeout
            await incoming.read_head()
        except BaseException:
            await body.aclose()
            raise
        about = {"http_version": incoming.version, "reason_phrase": incoming.reason}
        return httpx.Response(
            incoming.status, headers=incoming.headers, stream=body, extensions=about
        )

    async def _connect(self, url: httpx.URL, origin: Origin, tls_name: str | None) -> Connection:
        if origin.scheme not in _PORTS or not origin.host:
            raise httpx.UnsupportedProtocol("the URL does not start with http:// or https://")
        if not 0 < origin.port < 65536:
            raise httpx.ConnectError(f"{origin.port} is not a port")
        proxy = self._proxies.choose(url)
        first = Origin.of(proxy.url) if proxy else origin
        try:
            stream: ByteStream = await self._dialer.connect(first.host, first.port)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from None
        try:
            if proxy and first.scheme == "https":
                stream = await _start_tls(stream, first.host, None)
            if origin.scheme == "http":
                return Connection(stream, proxy)
            if proxy:
                await _open_tunnel(Connection(stream), origin, proxy)
            return Connection(await _start_tls(stream, tls_name or origin.host, self.tls))
        except (*BROKEN, anyio.EndOfStream, PeerClosed) as error:
            await stream.aclose()
            raise httpx.ConnectError(cause_of(error)) from None
        except BaseException:
            await stream.aclose()
            raise

    async def _take_idle(self, key: _Key) -> Connection | None:
        """The newest is reused first, so that the surplus ages out."""
        while idle := self._idle.get(key):
            connection, expires = idle.pop()
            self._room += 1
            if anyio.current_time() < expires and connection.is_usable():
                return connection
            await connection.close()
        return None

    async def give_back(self, key: _Key, connection: Connection) -> None:
        if self._closed or not self._room:
            await connection.close()
            return
        self._room -= 1
        self._idle.setdefault(key, deque()).append((connection, anyio.current_time() + KEEP_ALIVE))

    async def close_expired(self) -> None:
        for key, idle in list(self._idle.items()):
            while idle and (self._closed or idle[0][1] <= anyio.current_time()):
                self._room += 1
                await idle.popleft()[0].close()
            if not self._idle.get(key):
                self._idle.pop(key, None)

    async def aclose(self) -> None:
        self._closed = True
        await self.close_expired()


async def open_connections(url: httpx.URL, verify: ssl.SSLContext | bool, size: int) -> Connections:
    """Raises `TransportSettingError` now, if a variable that `url` depends on cannot be used."""

    def prepare() -> tuple[ssl.SSLContext | None, Proxies]:
        proxies = Proxies()
        proxies.choose(url)
        if verify is not True:
            return httpx.create_ssl_context(verify), proxies
        # Loading the roots is slow, and plain HTTP has no use for them.
        return default_tls() if url.scheme == "https" else None, proxies

    return Connections(*await anyio.to_thread.run_sync(prepare), max_idle=size)


class Body(httpx.AsyncByteStream):
    def __init__(
        self, owner: Connections, key: _Key, connection: Connection, incoming: Incoming
    ) -> None:
        self._owner, self._key, self._connection, self._incoming = owner, key, connection, incoming
        self.may_be_reused, self._open, self._hold = False, True, 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._hold and self._incoming.must_wait:
            # Every hold ends on the same tick, so that one wake-up of the process serves them all.
            await anyio.sleep(self._hold - anyio.current_time() % self._hold)
        self._hold = 0
        if data := await self._incoming.read_body():
            return data
        raise StopAsyncIteration

    def hold(self, seconds: float) -> None:
        self._hold = seconds

    async def aclose(self) -> None:
        if not self._open:
            return
        self._open = False
        self._incoming.close()
        if self.may_be_reused and self._incoming.complete and self._incoming.reusable:
            await self._owner.give_back(self._key, self._connection)
        else:
            await self._connection.close()


async def _start_tls(stream: ByteStream, name: str, tls: ssl.SSLContext | None) -> TLSStream:
    tls = tls or await anyio.to_thread.run_sync(default_tls)
    tls.set_alpn_protocols(["http/1.1"])
    # Many servers close without TLS's goodbye. HTTP's own framing tells us if a body was cut.
    return await TLSStream.wrap(stream, hostname=name, ssl_context=tls, standard_compatible=False)


async def _open_tunnel(connection: Connection, origin: Origin, proxy: httpx.Proxy) -> None:
    host = f"[{origin.host}]" if ":" in origin.host else origin.host
    target = f"{host}:{origin.port}"
    request = httpx.Request("CONNECT", proxy.url, headers={"Host": target, **_login(proxy)})
    await send_request(connection, request, target.encode(), None)
    answer = Incoming(connection, "CONNECT", None)
    await answer.read_head()
    if answer.status >= 300:
        raise httpx.ProxyError(f"the proxy answered {answer.status}")


def _login(proxy: httpx.Proxy) -> dict[str, str]:
    if not proxy.raw_auth:
        return {}
    return {"Proxy-Authorization": f"Basic {b64encode(b':'.join(proxy.raw_auth)).decode()}"}
