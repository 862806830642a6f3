"""One request and its reply, as the layer between the server and the app sees them.

Other layers read an `Exchange` and call its methods. Whoever catches an error
passes it to `Exchange.fail`, and `_tell` is the one place that writes an error reply.
"""

import math
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

import anyio
from anyio.lowlevel import checkpoint
from pydantic_core import to_json
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..concurrency.deadlines import BudgetExceeded, Deadline, budget
from ..concurrency.drain import ShuttingDown
from ..concurrency.grace import cancel_once, stop_if_cancelled
from ..context import request_id
from ..problems import CRASH, Problem, ProblemBody, report
from .departure import Departure, reports_lost_connections, when_connection_is_lost
from .rules import Rules, Visit, for_route, route_path
from .upload import BODY_HAS_COME, Upload

VISIT = "visit"
"""The key in the scope of a request's `Exchange`, or of a WebSocket's `Session`."""
MEDIA_TYPE = "application/problem+json"
# An error reply is sent outside the budget. On a server with no send timeout of its own, a client
# that has stopped reading could otherwise hold the request for ever.
LAST_WORD_TIMEOUT = 30
# Sending to a fast client never waits, so nothing else could run, and no deadline could fire.
MESSAGES_PER_CHECKPOINT = 32
# These cut a handler at an unknown point. A write may be half done, so it must not be retried.
_INTERRUPTIONS = ("budget_exceeded", "shutting_down")
# Closing on an unread upload resets the connection, and the client may lose the reply.
_UPLOAD_GRACE = 1.0
# At a deadline, cancelled work gets this long to clean up and send the error itself. If a thread,
# a side effect or the cleanup keeps it for longer, the error is sent without waiting.
_UNWINDING = 0.25
# From version 2.4 of the ASGI specification, Starlette's streams expect `send` to raise when the
# client has gone. We report that through `receive`, so we tell the app that the version is 2.3.
_ASGI = {"version": "3.0", "spec_version": "2.3"}

# Weak, because a library's long-lived task keeps the context of the request that started it.
_current: ContextVar[Callable[[], Visit | None]] = ContextVar("visit", default=lambda: None)


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        headers: dict[bytes, bytes],
        rules: Rules,
        cors: Middleware | None,
    ) -> None:
        self.departure, self.upload = Departure(scope), Upload(receive)
        scope["asgi"] = _ASGI
        self.scope, self.headers, self.path, self.cors = scope, headers, route_path(scope), cors
        self.request_id, self.began, self.caller = request_id.get(), anyio.current_time(), ""
        self.heartbeat = rules.heartbeat
        self.has_body = (
            b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        )
        is_arriving = self.has_body and BODY_HAS_COME not in (scope.get("extensions") or ())
        self.needs_listener = is_arriving or not reports_lost_connections(scope)
        self.upload.complete = not self.needs_listener
        self.status: int | None = None
        self.problem: Problem | None = None
        self.finished = False
        """Whether the app has sent the end of its reply, even if nobody was left to read it."""
        self._budget: Deadline | None = None
        self._seconds = math.inf
        self._cut_in_the_background: Exception | None = None
        self._encode_error: Callable[[ProblemBody], bytes] | None = None
        self._explanations: list[Callable[[Problem], Problem]] = []
        self._problem_formats = rules.problem_formats
        self._send, self._drain = send, rules.drain
        self._app_has_begun = self._body_was_read = self._body_was_cut = False
        self._sending = self._answered_at_deadline = self._is_over = False
        self._sent = 0
        self._waiting_for_disconnect = 0  # How many of the app's tasks are, inside `receive`.
        self._over: anyio.Event | None = None
        self._stop_watching = when_connection_is_lost(scope, self._connection_lost)

    @property
    def client_left(self) -> bool:
        return self.departure.happened

    @property
    def has_events(self) -> bool:
        return self._encode_error is not None

    def close(self) -> None:
        """Break the reference cycles, or the request's body waits for the garbage collector."""
        self._stop_watching()
        self._encode_error = self.upload.watch = self.upload.refusal = None
        self._cut_in_the_background, self._explanations = None, []

    async def begin(self, max_body_bytes: float) -> None:
        """The request has been let in, and the app is about to get it."""
        self._app_has_begun, self.upload.max_bytes = True, max_body_bytes
        if b"expect" not in self.headers:  # Such a client sends no body until the app asks for it.
            self.upload.open()
        if self.has_body and not self.needs_listener:
            await self.upload.read_what_has_come()

    async def run(self, app: ASGIApp, seconds: float) -> None:
        """Run the app as one unit of work with this budget. Raises whatever stopped it."""
        departure, self._seconds = self.departure, seconds
        with (
            self._drain.admit(),
            budget(seconds, "the request") as self._budget,
            cancel_once(departure.handler),
        ):
            await app(self.scope, self.receive, self.send)
        if self._cut_in_the_background is not None:
            raise self._cut_in_the_background
        if departure.handler.cancelled_caught and departure.handler.shield:
            # `run_background_task` made it a shield, with a deadline in place of the budget's.
            raise BudgetExceeded("the request", seconds)
        if departure.handler.cancelled_caught and self.upload.refusal is not None:
            raise self.upload.refusal
        was_cut = departure.happened and (self._body_was_cut or not self.finished)
        if departure.handler.cancelled_caught or was_cut:
            raise departure.as_problem()

    async def run_background_task(self, task: Callable[[], Awaitable[object]]) -> None:
        """It has a budget of its own. If that or shutdown cuts it, the app is not told."""
        if self._cut_in_the_background is not None:
            return  # As after a failure. This task may depend on the one that was cut.
        handler = self.departure.handler
        # From here on, the request's own budget and its place in the drain cancel nothing.
        handler.shield, handler.deadline = True, math.inf
        self._restart_budget()
        try:
            with self._drain.hold(), budget(self._seconds, "the request"):
                await task()
        except (BudgetExceeded, ShuttingDown) as error:
            self._cut_in_the_background = error
        finally:
            handler.deadline = anyio.current_time() + self._seconds  # For whatever follows.
            self._restart_budget()

    def begin_events(self, encode_error: Callable[[ProblemBody], bytes]) -> None:
        """The reply is a stream of events, so an error can still be sent after its status."""
        self._encode_error = encode_error

    def explain_failures(self, explain: Callable[[Problem], Problem]) -> None:
        """For a route that can add to any failure, such as what it had already done."""
        self._explanations.append(explain)

    async def listen(self) -> None:
        await self.upload.listen(lambda: self._depart(disconnected=True))

    def _connection_lost(self) -> None:
        if self.needs_listener:  # The end of the body may still be waiting in the server.
            self.upload.hurry()
        else:
            self._depart(disconnected=True)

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
        await self._answer_from_outside(self.departure.as_problem())

    async def keep_own_deadline(self) -> None:
        """Return once the budget is spent and answered for. A thread may keep the app going."""
        assert self._budget is not None
        while (left := self._budget.due + _UNWINDING - anyio.current_time()) > 0:  # noqa: ASYNC110
            await anyio.sleep(left)  # Then look again, because a reply restarts the budget.
        if not self.departure.happened:
            await self._answer_from_outside(report(BudgetExceeded("the request", self._seconds)))

    async def _answer_from_outside(self, problem: Problem) -> None:
        has_begun = self.status is not None
        if self.finished or self._sending or (has_begun and self._encode_error is None):
            return  # The reply is on its way, and has no room for an error.
        self._answered_at_deadline = True
        with anyio.move_on_after(LAST_WORD_TIMEOUT, shield=True):
            await self._tell(self._for_client(problem), self._transmit, has_begun, needs_cors=True)

    def _depart(self, *, disconnected: bool) -> None:
        self._end_the_wait()
        if self.finished or self.departure.happened or self._answered_at_deadline:
            return
        if self.status is None and self.upload.is_being_read and not self.upload.complete:
            # It learns of it at its next read, and can clean up. If it is stuck before then, as on
            # an upstream that has stopped taking the body, it is cancelled.
            self.departure.handler.deadline = anyio.current_time() + _UNWINDING
        if self.status is not None:
            if self._waiting_for_disconnect:  # A `StreamingResponse` does, and stops by itself.
                self.departure.spare_handler()
            self._restart_budget()
        self.departure.note(disconnected=disconnected)

    def _end_the_wait(self) -> None:
        self._is_over = True
        if self._over is not None:
            self._over.set()

    def _restart_budget(self) -> None:
        """What runs after the reply gets a whole budget of its own."""
        if self._budget is not None:
            self._budget.restart()

    async def receive(self) -> Message:
        if not self._body_was_read:
            if (piece := await self.upload.take()) is not None:
                self._body_was_read = not self.upload.has_more
                return {"type": "http.request", "body": piece, "more_body": self.upload.has_more}
            if self.upload.refusal is not None:
                self.departure.handler.cancel()
                await checkpoint()
            elif self.status is None:
                self._body_was_cut, self.departure.handler.deadline = True, math.inf
        if not self._is_over:
            self._over = self._over or anyio.Event()
            self._waiting_for_disconnect += 1
            try:
                await self._over.wait()
            finally:
                self._waiting_for_disconnect -= 1
        return {"type": "http.disconnect"}

    async def handler_has_returned(self) -> None:
        """From now on, a client that leaves stops only the reply."""
        await stop_if_cancelled()
        self.departure.spare_handler()

    async def send(self, message: Message) -> None:
        # A `def` handler returns even when it has been cancelled. Its dependencies will roll back,
        # so its success must not go out. Nor may the ending of a stream that was cut.
        await stop_if_cancelled()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            # A reply that hears of a disconnect stops by itself, and one with a length is not
            # endless. Neither needs cancelling, which would also cancel its background tasks.
            has_length = b"content-length" in dict(message.get("headers", ()))
            if self._waiting_for_disconnect or has_length:
                self.departure.spare_handler()
            if self.departure.happened:
                self._restart_budget()
        elif is_last(message):
            self.finished = True
            self.departure.spare_handler()
        elif self.departure.happened or self._sent % MESSAGES_PER_CHECKPOINT == 0:
            await checkpoint()  # Sending to nobody never waits either.
        self._sent += 1
        if not self._answered_at_deadline:
            await self._transmit(message)
        if self.finished:
            self._end_the_wait()
            self._restart_budget()

    async def _transmit(self, message: Message) -> None:
        self._sending = True
        try:
            if message["type"] == "http.response.start":
                await self._send(self._with_our_headers(message))
                self.upload.open()  # It is too late for a 100 Continue now.
                return
            if self.has_body and not self.upload.complete and is_last(message):
                self.upload.discard()
                await self._send({**message, "more_body": True})
                with anyio.move_on_after(_UPLOAD_GRACE):
                    await self.upload.wait_for_end(lambda: self._is_over)
                message = {"type": "http.response.body"}
            await self._send(message)
        except OSError:  # How some servers say that the client has gone.
            self._depart(disconnected=True)
        finally:
            self._sending = False

    def _with_our_headers(self, start: Message) -> Message:
        headers = list(start.get("headers", ()))
        if b"x-request-id" not in dict(headers):
            headers.append((b"x-request-id", self.request_id.encode()))
        # A load balancer must not reuse the connection of a service that is stopping, nor a client
        # one on which a body was announced and never asked for.
        if self._drain.draining or (b"expect" in self.headers and not self.upload.is_open):
            headers.append((b"connection", b"close"))
        return {**start, "headers": headers}

    @property
    def is_writing(self) -> bool:
        """Whether a handler that is not safe to cancel has what it needs to start."""
        has_it_all = self.upload.complete or not self.has_body
        return self._app_has_begun and has_it_all and not self.departure.safe_to_cancel

    @property
    def must_send_its_own_errors(self) -> bool:
        """Whether the route has something to add to a crash, such as "do not retry this".

        The app's own crash handler would leave that out. The way to know is to try it on one.
        """
        return self._for_client(CRASH) is not CRASH

    async def fail(
        self,
        problem: Problem,
        send: Send | None = None,
        *,
        has_begun: bool = False,
        needs_cors: bool = False,
    ) -> None:
        """Make this the request's outcome, and tell the client in whichever way is still open.

        Code inside the app passes its own `send`, so that the reply goes through the middleware,
        and says whether a reply `has_begun` on that.
        """
        self.record(problem)
        if send is None:
            send, has_begun, needs_cors = self._send_in_time, self.status is not None, True
            self.upload.discard()
        if not self.finished:
            await self._tell(self._for_client(problem), send, has_begun, needs_cors=needs_cors)
        if self._body_was_cut and problem.code == "client_left":
            self.status = problem.status  # In place of FastAPI's 400, which nobody got.
        elif needs_cors and self.cors and self.status == 200 and not has_begun:
            self.problem = None  # It was a preflight, which has no key, and CORS has answered it.

    def record(self, problem: Problem) -> None:
        """Make this the request's outcome, and send nothing."""
        self.problem = self._for_client(problem)

    def _for_client(self, problem: Problem) -> Problem:
        if problem.code in _INTERRUPTIONS and self.is_writing:
            problem = problem.not_to_retry("It may have taken effect.")
        for explain in self._explanations:
            problem = explain(problem)
        return problem

    async def _send_in_time(self, message: Message) -> None:
        with anyio.move_on_after(LAST_WORD_TIMEOUT):
            await self.send(message)

    async def _tell(
        self, problem: Problem, send: Send, has_begun: bool, *, needs_cors: bool
    ) -> None:
        if not has_begun:
            shape = for_route(self._problem_formats, self.departure.unrouted)
            reply = problem_reply(problem, shape)
            await with_cors(reply, self.cors if needs_cors else None)(
                self.scope, self.receive, send
            )
        elif self._encode_error is not None:
            event = self._encode_error(problem.body(self.request_id))
            await send({"type": "http.response.body", "body": event})
        # Otherwise the body stays unfinished, so that the client cannot take it for whole.


def problem_reply(problem: Problem, shape: Callable[[ProblemBody], object] | None) -> Response:
    body = problem.body(request_id.get())
    content = to_json(body if shape is None else shape(body), fallback=str)
    return Response(content, problem.status, problem.headers, MEDIA_TYPE)


def with_cors(reply: ASGIApp, cors: Middleware | None) -> ASGIApp:
    if cors is None:
        return reply
    kind, arguments, options = cors
    wrapped: ASGIApp = kind(reply, *arguments, **options)
    return wrapped


def is_last(message: Message) -> bool:
    """Early hints, and the note that a template sends to `TestClient`, come before the reply."""
    ends = ("http.response.body", "http.response.pathsend")
    return message["type"] in ends and not message.get("more_body")


def make_current(visit: Visit) -> Callable[[], None]:
    """Returns the function that undoes it."""
    visit.scope[VISIT] = visit
    token = _current.set(weakref.ref(visit))

    def undo() -> None:
        del visit.scope[VISIT]  # Or the request's body would wait for the garbage collector.
        _current.reset(token)

    return undo


def current_visit() -> Visit | None:
    """The request or the session that this code is part of, for code that is not given a scope."""
    visit = _current.get()()
    return visit if visit is not None and VISIT in visit.scope else None


def exchange_of(scope: Scope) -> Exchange:
    exchange = scope.get(VISIT)
    if not isinstance(exchange, Exchange):
        raise RuntimeError("this needs the request lifetime: call protect(app) first")
    return exchange
