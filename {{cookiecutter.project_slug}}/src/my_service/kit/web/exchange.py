"""One request and its reply, as the layer between the server and the app sees them."""

import os
import re
from collections.abc import Callable

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.deadlines import Deadline
from ..concurrency.drain import Drain
from ..problems import Problem, ProblemBody
from .departure import Departure
from .problems import MEDIA_TYPE
from .upload import Upload

# For a server with no send timeout of its own: a stalled client must not hold the last word.
LAST_WORD_TIMEOUT = 30

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
# Closing on an unread upload resets the connection, and the client may lose the reply.
_UPLOAD_GRACE = 1.0
# Cancelled work answers for itself once it has cleaned up, unless a side effect keeps it longer.
_UNWINDING = 0.25
# Under 2.4, Starlette's streams would wait for `send` to raise. Ours reports through `receive`.
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        *,
        drain: Drain,
        heartbeat: float,
        max_body_bytes: int,
    ) -> None:
        self.departure = Departure(scope)
        self.upload = Upload(receive, max_body_bytes)
        scope["exchange"], scope["asgi"] = self, _ASGI
        self.scope, self.heartbeat = scope, heartbeat
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        self.request_id = given.decode() if _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
        self.has_body = b"transfer-encoding" in self.headers or b"content-length" in self.headers
        self.began = anyio.current_time()
        self.caller = ""
        self.status: int | None = None
        self.problem: Problem | None = None
        self.finished = False
        """Whether the app has sent the end of its reply, even if nobody was left to read it."""
        self.budget: Deadline | None = None
        """Set once the request is admitted."""
        self.encode_error: Callable[[ProblemBody], bytes] | None = None
        """Set by a streaming response: how to report an error once the status has gone out."""
        self.format_problem: Callable[[ProblemBody], object] = lambda problem: problem
        self.amend_problem: Callable[[Problem], Problem] = lambda problem: problem
        """Set by a route that knows more about a failure, such as what had already been done."""
        self._send, self._drain = send, drain
        self._body_was_read = self._sending = self._answered_at_deadline = False
        self._listeners = 0
        self._over = anyio.Event()

    @property
    def outcome(self) -> str:
        """How the work ended: `done`, `client_left` if that stopped it, or a problem's code."""
        return self.problem.code if self.problem else "done"

    def close(self) -> None:
        """Break the reference cycles, or the request's body waits for the garbage collector."""
        del self.scope["exchange"], self.amend_problem
        self.encode_error = None

    async def listen(self) -> None:
        await self.upload.listen(lambda: self._depart(disconnected=True))

    async def keep_callers_deadline(self) -> None:
        """Answer on time, from outside the app, which may go on with a write."""
        await anyio.sleep_until(self.departure.deadline)
        if self.finished or self.departure.happened:
            return
        if not self.upload.complete:
            self.upload.discard()
        self._depart(disconnected=False)
        if self.departure.safe_to_cancel:
            await anyio.sleep(_UNWINDING)
        whole_or_plain = self.finished or (self.status is not None and self.encode_error is None)
        if self._sending or whole_or_plain:
            return  # The reply is on its way, and has no room for an error.
        self._answered_at_deadline = True
        problem = self.warn_of_write(self.departure.as_problem())
        with bounded_cleanup(LAST_WORD_TIMEOUT, "a reply"):
            await self._tell(self.amend_problem(problem), self._transmit)

    def _depart(self, *, disconnected: bool) -> None:
        self._over.set()
        if self.finished or self.departure.happened:
            return
        if self.status is not None:
            if self._listeners:  # A `StreamingResponse`, which stops when it hears of this.
                self.departure.spare_handler()
            self._restart_budget()
        self.departure.note(disconnected=disconnected)

    def _restart_budget(self) -> None:
        """Background tasks run after the reply, and get a whole budget of their own."""
        if self.budget is not None:
            self.budget.restart()

    async def receive(self) -> Message:
        if not self._body_was_read:
            body = await self.upload.take()
            self._body_was_read = True
            if body is not None:
                return {"type": "http.request", "body": body, "more_body": False}
            if self.status is None:  # It needs a body that will never come, so even a write stops.
                self.departure.handler.cancel()
                await checkpoint()
        if not self._over.is_set():
            self._listeners += 1
            try:
                await self._over.wait()
            finally:
                self._listeners -= 1
        return {"type": "http.disconnect"}

    async def handler_has_returned(self) -> None:
        """From now on, a client that leaves stops only the reply."""
        await checkpoint_if_cancelled()
        self.departure.spare_handler()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # A `def` handler returns even when it has been cancelled. Its dependencies will roll
            # back, so its success must not go out.
            await checkpoint_if_cancelled()
            self.status = message["status"]
            if self._listeners or b"content-length" in dict(message.get("headers", ())):
                self.departure.spare_handler()
            if self.departure.happened:
                self._restart_budget()
        elif not message.get("more_body"):
            self.finished = True
            self.departure.spare_handler()
        elif self.departure.happened:
            await checkpoint()  # Sending to nobody never waits, so nothing could stop a stream.
        if not self._answered_at_deadline:
            await self._transmit(message)
        if self.finished:
            self._restart_budget()

    async def _transmit(self, message: Message) -> None:
        self._sending = True
        try:
            if message["type"] == "http.response.start":
                message = self._with_our_headers(message)
            elif self.has_body and not (self.upload.complete or message.get("more_body")):
                self.upload.discard()
                await self._send({**message, "more_body": True})
                with anyio.move_on_after(_UPLOAD_GRACE):
                    await self.upload.wait_for_end()
                message = {"type": "http.response.body"}
            await self._send(message)
        except OSError:  # How some servers say that the client has gone.
            self._depart(disconnected=True)
        finally:
            self._sending = False

    def _with_our_headers(self, start: Message) -> Message:
        headers = [*start.get("headers", ()), (b"x-request-id", self.request_id.encode())]
        if self._drain.draining:  # So that a load balancer does not reuse the connection.
            headers.append((b"connection", b"close"))
        return {**start, "headers": headers}

    @property
    def is_writing(self) -> bool:
        """Whether a handler that is not safe to cancel has what it needs to start."""
        has_it_all = self.upload.complete or not self.has_body
        return self.budget is not None and has_it_all and not self.departure.safe_to_cancel

    def warn_of_write(self, problem: Problem) -> Problem:
        """For a problem that comes from outside the handler, so that its progress is unknown."""
        return problem.not_to_retry("It may have taken effect.") if self.is_writing else problem

    def record(self, problem: Problem) -> Problem:
        """Make it the request's outcome, and return what the client is to be told."""
        self.problem = self.amend_problem(problem)
        return self.problem

    async def fail(self, problem: Problem) -> None:
        """Tell the client in whichever way is still open: a status, or a last event."""
        told = self.record(problem)
        if not self.finished:
            await self._tell(told, self.send)

    async def _tell(self, problem: Problem, send: Send) -> None:
        if self.status is None:
            await self._render(problem)(self.scope, self.receive, send)
        elif self.encode_error is not None:
            last = self.encode_error(problem.body(self.request_id))
            await send({"type": "http.response.body", "body": last})
        # Otherwise the body stays unfinished, so that the client cannot take it for whole.

    def response(self, problem: Problem) -> Response:
        return self._render(self.record(problem))

    def _render(self, problem: Problem) -> Response:
        body = to_json(self.format_problem(problem.body(self.request_id)), fallback=str)
        return Response(body, problem.status, problem.headers, MEDIA_TYPE)


def exchange_of(scope: Scope) -> Exchange:
    exchange = scope.get("exchange")
    if not isinstance(exchange, Exchange):
        raise RuntimeError("this needs the request lifetime: call protect(app) first")
    return exchange
