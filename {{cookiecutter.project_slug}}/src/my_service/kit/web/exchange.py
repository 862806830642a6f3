"""One request and its reply, as the layer between the server and the app sees them.

Other layers read an `Exchange` and call its methods. Only this file assigns to it. Whoever catches
an error passes it to `Exchange.fail`, and `_tell` is the one place that writes an error reply.
"""

import os
import re
from collections.abc import Callable, Mapping

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.deadlines import Deadline, budget
from ..concurrency.drain import Drain
from ..problems import Problem, ProblemBody
from .access import Access, route_path
from .departure import Departure
from .problems import MEDIA_TYPE
from .upload import Upload, too_large

# An error reply is sent outside the budget. On a server with no send timeout of its own, a client
# that has stopped reading could otherwise hold the request for ever.
_LAST_WORD_TIMEOUT = 30
# These cut a handler at an unknown point. A write may be half done, so it must not be retried.
_INTERRUPTIONS = ("budget_exceeded", "shutting_down")
_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
# Closing on an unread upload resets the connection, and the client may lose the reply.
_UPLOAD_GRACE = 1.0
# At a caller's deadline, cancelled work gets this long to clean up and send the error itself. If a
# side effect keeps it for longer, the error is sent without waiting.
_UNWINDING = 0.25
# From version 2.4 of the ASGI specification, Starlette's streams expect `send` to raise when the
# client has gone. We report that through `receive`, so we tell the app that the version is 2.3.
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
        problem_formats: Mapping[str, Callable[[ProblemBody], object]],
    ) -> None:
        self.departure = Departure(scope)
        self.upload = Upload(receive, max_body_bytes)
        scope["exchange"], scope["asgi"] = self, _ASGI
        self.scope, self.heartbeat = scope, heartbeat
        self.path = route_path(scope)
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
        self._budget: Deadline | None = None
        self._encode_error: Callable[[ProblemBody], bytes] | None = None
        self._explain: Callable[[Problem], Problem] | None = None
        self._format_problem = problem_formats.get(self.path)
        self._send, self._drain = send, drain
        self._body_was_read = self._sending = self._answered_at_deadline = False
        self._waiting_for_disconnect = 0  # How many of the app's tasks are, inside `receive`.
        self._over = anyio.Event()

    @property
    def outcome(self) -> str:
        """How the work ended: `done`, `client_left` if that stopped it, or a problem's code."""
        return self.problem.code if self.problem else "done"

    def close(self) -> None:
        """Break the reference cycles, or the request's body waits for the garbage collector."""
        del self.scope["exchange"]
        self._encode_error = self._explain = None

    def identify(self, access: Access) -> None:
        """Set `caller`, or raise the `Problem` that refuses the request."""
        self.caller = access.check(self.scope, self.headers)

    async def run(self, app: ASGIApp, seconds: float) -> None:
        """Run the app as one unit of work with this budget. Raises whatever stopped it."""
        departure = self.departure
        with self._drain.admit(), budget(seconds, "the request") as self._budget, departure.handler:
            await app(self.scope, self.receive, self.send)
        if departure.handler.cancelled_caught and self.upload.too_large:
            raise too_large(self.upload.max_bytes)
        if departure.handler.cancelled_caught or (departure.happened and not self.finished):
            raise departure.as_problem()

    def begin_events(self, encode_error: Callable[[ProblemBody], bytes]) -> None:
        """The reply is a stream of events, so an error can still be sent after its status."""
        self._encode_error = encode_error

    def explain_failures(self, explain: Callable[[Problem], Problem]) -> None:
        """For a route that can add to any failure, such as what it had already done."""
        self._explain = explain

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
        has_begun = self.status is not None
        if self.finished or self._sending or (has_begun and self._encode_error is None):
            return  # The reply is on its way, and has no room for an error.
        self._answered_at_deadline = True
        problem = self._for_client(self.departure.as_problem())
        with bounded_cleanup(_LAST_WORD_TIMEOUT, "a reply"):
            await self._tell(problem, self._transmit, has_begun)

    def _depart(self, *, disconnected: bool) -> None:
        self._over.set()
        if self.finished or self.departure.happened:
            return
        if self.status is not None:
            if self._waiting_for_disconnect:  # A `StreamingResponse` does, and stops by itself.
                self.departure.spare_handler()
            self._restart_budget()
        self.departure.note(disconnected=disconnected)

    def _restart_budget(self) -> None:
        """Background tasks run after the reply, and get a whole budget of their own."""
        if self._budget is not None:
            self._budget.restart()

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
            self._waiting_for_disconnect += 1
            try:
                await self._over.wait()
            finally:
                self._waiting_for_disconnect -= 1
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
            # A reply that hears of a disconnect stops by itself, and one with a length is not
            # endless. Neither needs cancelling, which would also cancel its background tasks.
            has_length = b"content-length" in dict(message.get("headers", ()))
            if self._waiting_for_disconnect or has_length:
                self.departure.spare_handler()
            if self.departure.happened:
                self._restart_budget()
        elif _is_last(message):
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
            elif self.has_body and not self.upload.complete and _is_last(message):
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
        return self._budget is not None and has_it_all and not self.departure.safe_to_cancel

    @property
    def must_send_its_own_errors(self) -> bool:
        """Whether the route has something to add to a crash, such as "do not retry this".

        The app's own crash handler would leave that out. The way to know is to try it on one.
        """
        crash = Problem(500, "internal", "")
        return self._for_client(crash) is not crash

    async def fail(self, problem: Problem, send: Send | None = None) -> None:
        """Make this the request's outcome, and tell the client in whichever way is still open.

        Code inside the app passes its own `send`, so that the reply goes through the middleware.
        """
        self.record(problem)
        if not self.finished:
            has_begun = (self.status if send is None else self._encode_error) is not None
            await self._tell(self._for_client(problem), send or self._send_in_time, has_begun)

    def record(self, problem: Problem) -> None:
        """Make this the request's outcome, when the app's own handler sends the reply."""
        self.problem = self._for_client(problem)

    def _for_client(self, problem: Problem) -> Problem:
        if problem.code in _INTERRUPTIONS and self.is_writing:
            problem = problem.not_to_retry("It may have taken effect.")
        return problem if self._explain is None else self._explain(problem)

    async def _send_in_time(self, message: Message) -> None:
        with anyio.move_on_after(_LAST_WORD_TIMEOUT):
            await self.send(message)

    async def _tell(self, problem: Problem, send: Send, has_begun: bool) -> None:
        body = problem.body(self.request_id)
        if not has_begun:
            shaped = body if self._format_problem is None else self._format_problem(body)
            reply = Response(
                to_json(shaped, fallback=str), problem.status, problem.headers, MEDIA_TYPE
            )
            await reply(self.scope, self.receive, send)
        elif self._encode_error is not None:
            await send({"type": "http.response.body", "body": self._encode_error(body)})
        # Otherwise the body stays unfinished, so that the client cannot take it for whole.


def _is_last(message: Message) -> bool:
    """Early hints, and the note that a template sends to `TestClient`, come before the reply."""
    ends = ("http.response.body", "http.response.pathsend")
    return message["type"] in ends and not message.get("more_body")


def exchange_of(scope: Scope) -> Exchange:
    exchange = scope.get("exchange")
    if not isinstance(exchange, Exchange):
        raise RuntimeError("this needs the request lifetime: call protect(app) first")
    return exchange
