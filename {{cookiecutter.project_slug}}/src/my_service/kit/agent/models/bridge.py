"""Let an SDK that takes only an httpx2 client send its requests through an `Upstream`."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx
import httpx2

from ...upstream.client import Upstream

# The upstream sets these itself, for the body as it is sent.
_OURS = ("accept-encoding", "connection", "content-length", "host", "transfer-encoding")
_STOCK = ("accept", "accept-encoding", "connection", "user-agent")


class Bridge(httpx2.AsyncBaseTransport):
    """`edit` gets each JSON body, and returns the one to send."""

    def __init__(self, upstream: Upstream, edit: Callable[[Any], Any] = lambda body: body) -> None:
        self._upstream, self._edit = upstream, edit

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        upstream, body = self._upstream, await request.aread()
        # A header that the owner has set on the upstream wins over the SDK's.
        headers = {name: each for name, each in request.headers.items() if name not in _OURS}
        headers |= {"accept-encoding": "identity"}
        headers |= {name: each for name, each in upstream.headers.items() if name not in _STOCK}
        if body and "json" in headers.get("content-type", ""):
            body = json.dumps(self._edit(json.loads(body))).encode()
        sent = upstream.build_request(
            request.method, str(request.url), headers=headers, content=body
        )
        reply = await upstream.send(sent, stream=True)
        unchanged = [(n, v) for n, v in reply.headers.multi_items() if n != "content-encoding"]
        return httpx2.Response(reply.status_code, headers=unchanged, stream=_Body(reply))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: httpx.Response) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._reply.is_success:
            yield await self._reply.aread()
            return
        async for piece in self._reply.aiter_bytes():
            yield piece

    async def aclose(self) -> None:
        await self._reply.aclose()
