"""One WebSocket session, as the layer between the server and the app sees it.

It is admitted, checked and drained like a request. A handler whose client has left learns of it at
its next `receive` or `send`, as it does in plain FastAPI, and has one request's budget to end in.
One that only waits for something to send might never learn of it, so that one is cancelled.
"""

import math
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect, WebSocketDisconnected

from ..concurrency.deadlines import budget
from ..concurrency.unwrap import leaves, unwrap_single
from ..context import request_id
from ..problems import CLIENT_LEFT, Problem
from .departure import when_connection_is_lost
from .exchange import LAST_WORD_TIMEOUT, MESSAGES_PER_CHECKPOINT, problem_reply
from .rules import Rules, route_path, rules_of_route

MAX_MESSAGE_BYTES = "max_message_bytes"
"""Set in the scope, so that our own server can refuse a message before it has all arrived."""
BEARER = "bearer"
"""A browser cannot set headers on a WebSocket, so it sends this and a key as its subprotocols."""
_TIME_TO_NOTICE = 1.0
NORMAL, GOING_AWAY, REFUSED, TOO_BIG, FAILED, TRY_LATER = 1000, 1001, 1008, 1009, 1011, 1013
_OUTLIVED = Problem(504, "budget_exceeded", "the handler ran on after its session was closed")


class Session:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, rules: Rules, cors: Middleware | None
    ) -> None:
        self.scope, self.path, self.cors = scope, route_path(scope), cors
        self.request_id, self.began, self.caller = request_id.get(), anyio.current_time(), ""
        self.status: int | None = None
        self.problem: Problem | None = None
        self.client_left = False
        self._receive, self._send, self._rules = receive, send, rules
        self._own = rules_of_route(scope)
        self._max_bytes = self._own.max_body_bytes or rules.max_body_bytes or math.inf
        self._handler = anyio.CancelScope()
        self._closed = self._handling_a_message = self._shutting_down = self._app_knows = False
        self._ended_at = math.inf
        self._may_close = anyio.Event()
        self._sent = 0
        self._offered_bearer = _move_key_to_header(scope)
        scope[MAX_MESSAGE_BYTES] = self._max_bytes
        self.close = when_connection_is_lost(scope, self._note_end)

    async def run(self, app: ASGIApp) -> None:
        """Run the app as one unit of work. Raises whatever stopped it."""
        rules, own = self._rules, self._own
        with rules.drain.admit(), rules.drain.on_wind_down(self._wind_down):
            if rules.access is not None:
                with budget(rules.budget, "the handshake"):
                    self.caller = await rules.access.check(self.scope, public=bool(own.public))
            with budget(own.budget or math.inf, "the session"), self._handler, unwrap_single():
                async with anyio.create_task_group() as group:
                    group.start_soon(self._close_for_shutdown)
                    await app(self.scope, self.receive, self.send)
                    group.cancel_scope.cancel()
        if self._handler.cancelled_caught:
            raise (CLIENT_LEFT if self.client_left else _OUTLIVED).copy()
        await self._close(NORMAL, "")

    def is_its_end(self, error: Exception) -> bool:
        """Whether the handler merely let out the error that told it that the session was over."""
        ends = (WebSocketDisconnect, WebSocketDisconnected)
        return self._closed and all(isinstance(leaf, ends) for leaf in leaves(error))

    async def receive(self) -> Message:
        self._handling_a_message = False
        if self._shutting_down:
            self._may_close.set()
        message = await self._receive()
        if message["type"] == "websocket.receive":
            if len(message.get("bytes") or (message.get("text") or "").encode()) <= self._max_bytes:
                self._handling_a_message = True
                return message
            message = {"type": "websocket.disconnect", "code": TOO_BIG}
        if message["type"] == "websocket.disconnect":
            if message.get("code") == TOO_BIG:
                detail = f"a message is over {self._max_bytes} bytes"
                await self.fail(Problem(413, "body_too_large", detail))
            self._note_end(app_knows=True)
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        self._sent += 1
        if self._sent % MESSAGES_PER_CHECKPOINT == 0:
            await checkpoint()
        if kind == "websocket.close":
            self._app_knows = True
            await self._close(message.get("code", NORMAL), message.get("reason") or "")
            return
        if kind == "websocket.accept":
            self.status = 101
            headers = [*(message.get("headers") or ()), (b"x-request-id", self.request_id.encode())]
            chosen = message.get("subprotocol") or (BEARER if self._offered_bearer else None)
            message = {**message, "headers": headers, "subprotocol": chosen}
        elif kind == "websocket.http.response.start":
            self.status, self._closed, self._app_knows = message["status"], True, True
        elif kind == "websocket.send" and self._closed:
            self._note_end(app_knows=True)
            raise ConnectionResetError  # Starlette turns it into `WebSocketDisconnect`.
        try:
            await self._send(message)
        except OSError:
            self._note_end(app_knows=kind == "websocket.send")
            if kind == "websocket.send":
                raise

    def _note_end(self, *, app_knows: bool = False) -> None:
        """The connection is over, and the handler may still be running."""
        self.client_left = self.client_left or not self._closed
        self._closed, self._app_knows = True, self._app_knows or app_knows
        self._ended_at = min(self._ended_at, anyio.current_time())
        cancel = self._own.cancel_on_disconnect
        if cancel and self.client_left:
            seconds = 0.0
        elif cancel is False or self._app_knows or self._handling_a_message:
            seconds = self._rules.budget
        else:
            seconds = _TIME_TO_NOTICE
        self._handler.deadline = self._ended_at + seconds

    def _wind_down(self) -> None:
        self._shutting_down = True
        if not self._handling_a_message:  # Otherwise its client gets the answer to that first.
            self._may_close.set()

    async def _close_for_shutdown(self) -> None:
        """A session has no end of its own, so shutdown cannot just wait for it."""
        await self._may_close.wait()
        while self._handling_a_message:
            self._may_close = anyio.Event()
            await self._may_close.wait()
        await self.fail(Problem(503, "shutting_down", "the service is shutting down"))
        self._note_end()

    def record(self, problem: Problem) -> None:
        self.problem = self.problem or problem

    async def fail(self, problem: Problem) -> None:
        """Make this the session's outcome, and tell the client if that is still possible."""
        self.record(problem)
        can_refuse = "websocket.http.response" in (self.scope.get("extensions") or {})
        if self.status is None and can_refuse and not self._closed:
            with anyio.move_on_after(LAST_WORD_TIMEOUT):
                await problem_reply(problem, None)(self.scope, self.receive, self.send)
        else:
            await self._close(_close_code(problem), problem.code[:100])

    async def _close(self, code: int, reason: str) -> None:
        if self._closed:
            return
        self._closed, self.status = True, self.status or 403
        with anyio.move_on_after(LAST_WORD_TIMEOUT, shield=True), suppress(OSError):
            await self._send({"type": "websocket.close", "code": code, "reason": reason})


def _close_code(problem: Problem) -> int:
    if problem.code == "shutting_down":
        return GOING_AWAY
    otherwise = REFUSED if problem.status < 500 else FAILED
    return {413: TOO_BIG, 429: TRY_LATER, 503: TRY_LATER}.get(problem.status, otherwise)


def _move_key_to_header(scope: Scope) -> bool:
    """For `new WebSocket(url, ["bearer", key])`. Unlike a query, that stays out of access logs."""
    offered = list(scope.get("subprotocols") or ())
    if BEARER not in offered[:-1]:
        return False
    key = offered[offered.index(BEARER) + 1]
    scope["headers"] = [*scope["headers"], (b"authorization", f"Bearer {key}".encode())]
    return True
