"""The server's side of one WebSocket, from its handshake to its close frame, on wsproto.

hypercorn's own inflates a message before it checks its size, never checks that a ping was answered,
and tells the app that every close was abnormal.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

import anyio
import h11
from anyio.lowlevel import checkpoint
from starlette.types import ASGIApp, Message, Scope
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.utilities import RemoteProtocolError

from ..concurrency.drain import Overloaded
from ..concurrency.memory import SMALL, Account, current_account
from ..concurrency.streams import Change
from ..web.sessions import MAX_MESSAGE_BYTES, TOO_BIG, TRY_LATER

_ABNORMAL = 1006
# Pongs and the close frame queue behind messages, so a few that the app never reads must not stop
# the reading. Past this, the client waits for the app.
_READ_AHEAD = 256 * 1024
_BYTES_PER_MESSAGE = 300
_COPIES = 6  # Of a message: in pieces, joined, decoded, and whatever the app makes of it.
# After our close frame, the client gets this long to send its own. Closing the socket on unread
# data resets it, and the client might lose our frame.
_CLOSING_TIME = 1.0


def scope_for(request: h11.Request, client: object, server: object) -> Scope:
    path, _, query = request.target.partition(b"?")
    return {
        "type": "websocket",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": request.http_version.decode(),
        "scheme": "ws",
        "path": unquote(path.decode("ascii")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(request.headers),
        "client": client,
        "server": server,
        "extensions": {"websocket.http.response": {}},
    }


class WebSocket:
    def __init__(
        self, scope: Scope, write: Callable[[bytes], Awaitable[None]], abort: Callable[[], None]
    ) -> None:
        self._scope, self._write, self._abort = scope, write, abort
        self._protocol = WSConnection(ConnectionType.SERVER)
        self._writing = anyio.Lock(fast_acquire=True)  # A large frame is written in slices.
        self._inbox: deque[tuple[Message, int]] = deque()
        self._unread, self._changed = 0, Change()
        self._part, self._with_the_app = bytearray(), 0
        self._account: Account | None = None
        self._ending: Message | None = None
        self._connected = False
        self._over = anyio.Event()
        self._heard = anyio.current_time()

    async def serve(self, app: ASGIApp, ping_every: float, patience: float) -> None:
        """Return when the socket can be closed."""
        if not await self._read_handshake():
            return
        async with anyio.create_task_group() as group:
            group.start_soon(self._watch_peer, ping_every, patience)
            try:
                await app(self._scope, self._receive, self._send)
            finally:
                self._end(_ABNORMAL)
            if self._protocol.state is ConnectionState.LOCAL_CLOSING:
                with anyio.move_on_after(_CLOSING_TIME):
                    await self._over.wait()
            group.cancel_scope.cancel()

    async def _read_handshake(self) -> bool:
        try:
            self._protocol.initiate_upgrade_connection(self._scope["headers"], b"/")
        except RemoteProtocolError as error:
            await self._transmit(error.event_hint or events.RejectConnection())
            return False
        for event in self._protocol.events():
            if isinstance(event, events.Request):
                self._scope["subprotocols"] = event.subprotocols
        return True

    async def _watch_peer(self, ping_every: float, patience: float) -> None:
        """A peer that has lost its power or its network sends no close frame, and no FIN."""
        while True:
            await anyio.sleep(ping_every)
            if self._protocol.state is not ConnectionState.OPEN:
                continue
            asked = anyio.current_time()
            await self._transmit(events.Ping())
            while self._heard < asked:
                if anyio.current_time() > asked + patience:
                    self._abort()
                    return
                await anyio.sleep(min(ping_every, patience / 4))

    async def data_received(self, data: bytes) -> None:
        if self._protocol.state not in (ConnectionState.OPEN, ConnectionState.LOCAL_CLOSING):
            return
        self._heard = math.inf  # While we wait for the app, its answers could not be heard.
        self._protocol.receive_data(data)
        for event in self._protocol.events():
            if isinstance(event, events.Message) and self._ending is None:
                await self._collect(event)
            elif isinstance(event, events.Ping):
                await self._transmit(event.response())
            elif isinstance(event, events.CloseConnection):  # Also for a frame that is malformed.
                self._end(event.code, event.reason or "")
                await self._transmit(event.response())
                self._abort()
        self._heard = anyio.current_time()

    async def _collect(self, event: events.Message) -> None:  # type: ignore[type-arg]
        is_text = isinstance(event.data, str)
        self._part += event.data.encode() if is_text else event.data
        if len(self._part) > self._scope.get(MAX_MESSAGE_BYTES, math.inf):
            self._part = bytearray()
            await self._close(TOO_BIG, "body_too_large")
        elif not self._fits():
            self._part = bytearray()
            await self._close(TRY_LATER, "overloaded")
        elif event.message_finished:
            content = {"text": self._part.decode()} if is_text else {"bytes": bytes(self._part)}
            size, self._part = len(self._part) + _BYTES_PER_MESSAGE, bytearray()
            self._inbox.append(({"type": "websocket.receive", **content}, size))
            self._unread += size
            self._changed.announce()
            while self._unread > _READ_AHEAD and self._ending is None:
                await self._changed.wait()

    def _fits(self) -> bool:
        """Count what has arrived, until the app asks for the message after it."""
        if self._account is not None:
            cost = _COPIES * (len(self._part) + self._unread + self._with_the_app)
            if cost < SMALL:
                self._account.release(self)
                return True
            try:
                self._account.hold(self, cost, may_refuse=True)
            except Overloaded:
                return False
        return True

    def connection_lost(self) -> None:
        self._end(_ABNORMAL)
        self._over.set()

    def _end(self, code: int, reason: str = "") -> None:
        if self._ending is None:
            self._ending = {"type": "websocket.disconnect", "code": int(code), "reason": reason}
            self._changed.announce()

    async def _receive(self) -> Message:
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        self._with_the_app = 0
        self._fits()
        if self._inbox or self._ending:
            await checkpoint()
        while not self._inbox:
            if self._ending is not None:
                return self._ending
            await self._changed.wait()
        message, self._with_the_app = self._inbox.popleft()
        self._unread -= self._with_the_app
        self._changed.announce()
        return message

    async def _send(self, message: Message) -> None:
        if self._ending is not None:
            raise ConnectionResetError("the WebSocket is closed")
        headers = list(message.get("headers") or ())
        match message["type"]:
            case "websocket.send" if message.get("bytes") is not None:
                await self._transmit(events.BytesMessage(message["bytes"]))
            case "websocket.send":
                await self._transmit(events.TextMessage(message["text"]))
            case "websocket.accept":
                self._account = current_account()
                await self._transmit(events.AcceptConnection(message["subprotocol"], [], headers))
            case "websocket.close" if self._protocol.state is ConnectionState.CONNECTING:
                await self._transmit(events.RejectConnection(403))
                self._end(_ABNORMAL)
            case "websocket.close":
                await self._close(message["code"], message["reason"])
            case "websocket.http.response.start":
                await self._transmit(events.RejectConnection(message["status"], headers, True))
            case "websocket.http.response.body":
                is_last = not message.get("more_body")
                await self._transmit(events.RejectData(message.get("body", b""), is_last))
                if is_last:
                    self._end(_ABNORMAL)

    async def _close(self, code: int, reason: str) -> None:
        await self._transmit(events.CloseConnection(code, reason))
        self._end(code, reason)

    async def _transmit(self, event: events.Event) -> None:
        async with self._writing:
            closed = (ConnectionState.LOCAL_CLOSING, ConnectionState.CLOSED)
            if self._protocol.state not in closed:
                await self._write(self._protocol.send(event))
