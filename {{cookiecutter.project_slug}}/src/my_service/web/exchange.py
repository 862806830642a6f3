"""One request and its reply, as the layer between the server and the app sees them."""

import os
import re
from collections.abc import Callable

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..concurrency.drain import Drain
from .problems import MEDIA_TYPE, Problem, ProblemBody

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
# Closing on an unread upload resets the connection, and the client may lose the reply.
_UPLOAD_GRACE = 1.0


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, *, drain: Drain, heartbeat: float
    ) -> None:
        scope["exchange"] = self
        self.scope, self.heartbeat = scope, heartbeat
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        self.request_id = given.decode() if _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
        self.began = anyio.current_time()
        self.caller = ""
        self.status: int | None = None
        self.problem: Problem | None = None
        self.finished = self.client_left = False
        self.work = anyio.CancelScope()
        """Around the app. Cancelled when the client leaves or sends too much."""
        self.encode_error: Callable[[ProblemBody], bytes] | None = None
        """Set by a streaming response: how to report an error once the status has gone out."""
        self.format_problem: Callable[[ProblemBody], object] = lambda problem: problem
        self._receive, self._send, self._drain = receive, send, drain
        self._body: list[bytes] | None = []
        self.has_body = b"transfer-encoding" in self.headers or b"content-length" in self.headers
        self._uploaded, self._over = anyio.Event(), anyio.Event()

    @property
    def outcome(self) -> str:
        """Why it ended: `done`, `client_left`, or a problem's code."""
        return "client_left" if self.client_left else self.problem.code if self.problem else "done"

    async def listen(self, max_bytes: int) -> None:
        """Be the only reader of the server's `receive`, from the start to the end.

        A disconnect is told to nobody else, and an unread body blocks hypercorn's last `send`.
        """
        size = 0
        while (message := await self._receive())["type"] == "http.request":
            if self._body is not None:
                self._body.append(message.get("body", b""))
                size += len(self._body[-1])
                if size > max_bytes:
                    self.discard_body()
                    self.problem = too_large(max_bytes)
                    self.work.cancel()
            if not message.get("more_body"):
                self._uploaded.set()
        if not self.finished:
            self.client_left = True
            self.work.cancel()
        self._uploaded.set()
        self._over.set()

    def close(self) -> None:
        """Break the reference cycles, or the request's body waits for the garbage collector."""
        del self.scope["exchange"]
        self.encode_error = None

    def discard_body(self) -> None:
        self._body = None

    async def receive(self) -> Message:
        if not self._uploaded.is_set():
            await self._uploaded.wait()
        if self._body is not None and not self.client_left:
            body, self._body = b"".join(self._body), None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._over.wait()
        await checkpoint_if_cancelled()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        uploading = self.has_body and not self._uploaded.is_set()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = [*message.get("headers", ()), (b"x-request-id", self.request_id.encode())]
            if self._drain.draining:  # So that a load balancer does not reuse the connection.
                headers.append((b"connection", b"close"))
            message = {**message, "headers": headers}
        elif not message.get("more_body"):
            self.finished = True
            if uploading:
                self.discard_body()
                await self._send({**message, "more_body": True})
                with anyio.move_on_after(_UPLOAD_GRACE):
                    await self._uploaded.wait()
                message = {"type": "http.response.body"}
        await self._send(message)

    async def fail(self, problem: Problem) -> None:
        """Tell the client in whichever way is still open: a status, or a last event."""
        self.problem = problem
        if self.finished or self.client_left:
            return
        if self.status is None:
            await self.response(problem)(self.scope, self.receive, self.send)
        elif self.encode_error is not None:
            last = self.encode_error(problem.body(self.request_id))
            await self.send({"type": "http.response.body", "body": last})
        # Otherwise the body stays unfinished, so that the client cannot take it for whole.

    def response(self, problem: Problem) -> Response:
        self.problem = problem
        body = to_json(self.format_problem(problem.body(self.request_id)), fallback=str)
        return Response(body, problem.status, problem.headers, MEDIA_TYPE)


def exchange_of(scope: Scope) -> Exchange:
    exchange = scope.get("exchange")
    if not isinstance(exchange, Exchange):
        raise RuntimeError("this needs the request lifetime: call protect(app) first")
    return exchange


def too_large(max_bytes: int) -> Problem:
    return Problem(413, "body_too_large", f"the request body is over {max_bytes} bytes")
