"""An httpx transport on aiohttp's parser and connection pool, for asyncio.

The httpx-aiohttp package does the same job in general. This one does only what `Upstream`
needs, at less cost for each call, and can leave a socket unread for a moment (`hold`).
"""

import asyncio
import ssl
from base64 import b64encode
from typing import Self

import aiohttp
import httpx
import yarl

from .aiohttp_tls import Connector


class AiohttpTransport(httpx.AsyncBaseTransport):
    def __init__(self, tls: ssl.SSLContext, proxy: httpx.Proxy | None, keep_alive: float) -> None:
        self._proxy = yarl.URL(str(proxy.url)) if proxy else None
        self._proxy_headers = {}
        self._holds = Holds()
        if proxy and proxy.raw_auth:
            login = b64encode(b":".join(proxy.raw_auth)).decode()
            self._proxy_headers["proxy-authorization"] = f"Basic {login}"
        self._session = aiohttp.ClientSession(
            connector=Connector(limit=0, ssl=tls, keepalive_timeout=keep_alive),
            cookie_jar=aiohttp.DummyCookieJar(),  # One user's cookie must not serve the next.
            timeout=aiohttp.ClientTimeout(),  # No timeouts of its own: `call_timeout` has them.
            auto_decompress=False,
        )
        self._session._retry_connection = False  # It would replay a GET, PUT or DELETE by itself.

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        headers = {name.decode(): value.decode() for name, value in request.headers.raw}
        # The proxy's credentials go only where the proxy reads them. For HTTPS that is the CONNECT
        # request: the request inside the tunnel would hand them to the upstream.
        tunnel = request.url.scheme == "https"
        response = await self._session.request(
            request.method,
            yarl.URL(str(request.url), encoded=True),
            headers=headers if tunnel else headers | self._proxy_headers,
            data=request.content or None,
            allow_redirects=False,
            proxy=self._proxy,
            proxy_headers=self._proxy_headers if tunnel else None,
        )
        body = Body(response, self._holds)
        return httpx.Response(response.status, headers=response.raw_headers, stream=body)

    async def aclose(self) -> None:
        await self._session.close()


class Holds:
    """They all end together, so that one wake-up of the process serves every stream."""

    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def add(self, socket: asyncio.Transport, seconds: float) -> None:
        if not self._paused:
            asyncio.get_running_loop().call_later(seconds, self._end)
        socket.pause_reading()
        self._paused.append(socket)

    def _end(self) -> None:
        paused, self._paused = self._paused, []
        for socket in paused:
            if not socket.is_closing():
                socket.resume_reading()


class Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse, holds: Holds) -> None:
        self._response, self._holds = response, holds
        # After a malformed chunk, aiohttp closes the socket and never wakes the body's reader.
        protocol = response.connection.protocol if response.connection else None
        self._lost = None if protocol is None else protocol.closed
        if self._lost is not None:
            self._lost.remove_done_callback(_mark_as_seen)
            self._lost.add_done_callback(_mark_as_seen)
            self._lost.add_done_callback(self._fail_if_incomplete)
        elif protocol is not None:
            self._fail_if_incomplete()

    def _fail_if_incomplete(self, *_: object) -> None:
        content = self._response.content
        if not (content.is_eof() or content.exception()):
            content.set_exception(aiohttp.ClientPayloadError("the body is malformed"))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        content = self._response.content
        # After a cut, aiohttp raises at once and drops what arrived just before it.
        if content.exception() and (data := content._read_nowait(-1)):
            return data
        if data := await content.readany():
            return data
        raise StopAsyncIteration

    def hold(self, seconds: float) -> None:
        connection = self._response.connection
        if connection and (socket := connection.transport) and socket.is_reading():
            self._holds.add(socket, seconds)

    async def aclose(self) -> None:
        if self._lost is not None:
            self._lost.remove_done_callback(self._fail_if_incomplete)
        self._response.release()  # This closes the connection unless the body is complete.


def _mark_as_seen(future: asyncio.Future[None]) -> None:
    """Or asyncio logs the error with which a connection was lost, long after its last use."""
    if not future.cancelled():
        future.exception()
