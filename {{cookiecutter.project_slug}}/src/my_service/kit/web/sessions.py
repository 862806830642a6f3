"""One WebSocket session, as the layer between the server and the app sees it.

It is admitted, checked and drained like a request. A handler whose client has left learns of it at
its next `receive` or `send`, as it does in plain FastAPI, and has one request's budget to end in.
"""

import math
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect, WebSocketDisconnected

from ..concurrency.deadlines import budget
from ..concurrency.grace import cancel_once
from ..concurrency.unwrap import leaves, unwrap_single
from ..context import request_id
from ..problems import CLIENT_LEFT, Problem
from .departure import when_connection_is_lost
from .exchange import LAST_WORD_TIMEOUT, MESSAGES_PER_CHECKPOINT, problem_reply
from .handlers import let_in
from .rules import Rules, route_path, rules_of_route

MAX_MESSAGE_BYTES = "max_message_bytes"
"""Set in the scope, so that our own server can refuse a message before it has all arrived."""
BEARER = "bearer"
"""A browser cannot set headers on a WebSocket, so it sends this and a key as its subprotocols."""
# At shutdown, a handler gets this long after a message to answer it. One that has not asked for the
# next message by then may never do so, as when the first one was a subscription.
_TIME_TO_ANSWER = 5.0
NORMAL, GOING_AWAY, REFUSED, TOO_BIG, FAILED, TRY_LATER = 1000, 1001, 1008, 1009, 1011, 1013


class Session:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, rules: Rules, cors: Middleware | None
    ) -> None:
        self.scope, self.path, self.cors = scope, route_path(scope), cors
        self.request_id, self.began, self.caller = request_id.get(), anyio.current_time(), ""
        self.status: int | None = None
        self.problem: Problem | None = None
        self.client_left, self.ended = False, anyio.Event()
        self._receive, self._send, self._rules = receive, send, rules
        self._own = rules_of_route(scope)
        self._max_bytes = self._own.max_body_bytes or rules.max_body_bytes or math.inf
        self._handler = anyio.CancelScope()
        self._closed = False
        self._answer_due = -math.inf
        self._shutting_down = anyio.Event()
        self._sent = 0
        self._offered_bearer = _move_key_to_header(scope)
        scope[MAX_MESSAGE_BYTES] = self._max_bytes
        self.close = when_connection_is_lost(scope, self._note_end)

    async def run(self, app: ASGIApp) -> None:
        """Run the app as one unit of work. Raises whatever stopped it."""
        rules, own = self._rules, self._own
        with rules.drain.admit(), rules.drain.on_wind_down(self._shutting_down.set):
            with budget(rules.budget, "the handshake"):
                if not await let_in(self, rules.access, public=bool(own.public)):
                    return
            share = rules.admit(self, self._max_bytes)
            with (
                share,
                budget(own.budget or math.inf, "the session"),
                cancel_once(self._handler),
                unwrap_single(),
            ):
                async with anyio.create_task_group() as group:
                    group.start_soon(self._close_for_shutdown)
                    with cancel_once():
                        await app(self.scope, self.receive, self.send)
                    group.cancel_scope.cancel()
        if self._handler.cancelled_caught and self.client_left:
            raise CLIENT_LEFT.copy()
        await self._close(NORMAL, "")

    def is_its_end(self, error: Exception) -> bool:
        """Whether the handler merely let out the error that told it that the session was over."""
        ends = (WebSocketDisconnect, WebSocketDisconnected)
        return self._closed and all(isinstance(leaf, ends) for leaf in leaves(error))

    async def receive(self) -> Message:
        self._answer_due = -math.inf
        message = await self._receive()
        if message["type"] == "websocket.receive":
            if len(message.get("bytes") or (message.get("text") or "").encode()) <= self._max_bytes:
                self._answer_due = anyio.current_time() + _TIME_TO_ANSWER
                return message
            message = {"type": "websocket.disconnect", "code": TOO_BIG}
        if message["type"] == "websocket.disconnect":
            if message.get("code") == TOO_BIG:
                detail = f"a message is over {self._max_bytes} bytes"
                await self.fail(Problem(413, "body_too_large", detail))
            elif (message.get("code"), message.get("reason")) == (TRY_LATER, "overloaded"):
                await self.fail(Problem(503, "overloaded", "there is no room for the message"))
            self._note_end()
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        self._sent += 1
        if self._sent % MESSAGES_PER_CHECKPOINT == 0:
            await checkpoint()
        if kind == "websocket.close":
            await self._close(message.get("code", NORMAL), message.get("reason") or "")
            return
        if kind == "websocket.accept":
            self.status = 101
            headers = [*(message.get("headers") or ()), (b"x-request-id", self.request_id.encode())]
            chosen = message.get("subprotocol") or (BEARER if self._offered_bearer else None)
            message = {**message, "headers": headers, "subprotocol": chosen}
        elif kind == "websocket.http.response.start":
            self.status, self._closed = message["status"], True
        elif kind == "websocket.send" and self._closed:
            raise ConnectionResetError  # Starlette turns it into `WebSocketDisconnect`.
        try:
            await self._send(message)
        except OSError:
            self._note_end()
            if kind == "websocket.send":
                raise

    def _note_end(self) -> None:
        """The connection is over, and the handler may still be running."""
        self.client_left, self._closed = self.client_left or not self._closed, True
        self.ended.set()
        was_ours = not self.client_left and self.problem is None  # The handler closed it itself.
        seconds = 0 if self._own.cancel_on_disconnect and not was_ours else self._rules.budget
        self._handler.deadline = min(self._handler.deadline, anyio.current_time() + seconds)

    async def _close_for_shutdown(self) -> None:
        """A session has no end of its own, so shutdown cannot just wait for it."""
        await self._shutting_down.wait()
        while anyio.current_time() < self._answer_due:  # noqa: ASYNC110 (only at shutdown)
            await anyio.sleep(0.01)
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
