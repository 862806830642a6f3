"""One request on the wire, from the wait for a connection until its reply is closed.

Every outbound call is made of these, so the timeout, the connection limit, the headers that we
pass on, the metrics and the translation of errors are all written here, once.
"""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import anyio
import httpx
from anyio.lowlevel import checkpoint

from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.deadlines import CallTimeout, Countdown, stop_if_late, time_left
from ..context import request_id
from .errors import UPSTREAM, UpstreamError, also_httpx, scrub_echo
from .network.connection import limited
from .network.connections import IF_TIME_RUNS_OUT, Body
from .policy import Policy

T = TypeVar("T")

CLOSE_TIMEOUT = 0.25
_OUR_OWN_FAULT = (httpx.LocalProtocolError, httpx.UnsupportedProtocol)
_PHASES: dict[type[Exception], str] = {
    httpx.PoolTimeout: "pool",
    httpx.ConnectTimeout: "connect",
    httpx.WriteTimeout: "write",
    httpx.ReadTimeout: "read",
}


@dataclass(frozen=True)
class Link:
    """What all attempts on one upstream share."""

    name: str
    policy: Policy
    network: httpx.AsyncBaseTransport
    slots: anyio.Semaphore
    streams: set["Attempt"]
    """The attempts whose replies are in their callers' hands."""


class Attempt(httpx.AsyncByteStream):
    """Run each step through `timed`, or the last through `finish`. It iterates the raw body.

    It changes its request, so each attempt needs one of its own.
    """

    def __init__(self, link: Link, request: httpx.Request, idle_timeout: float | None) -> None:
        self._link = link
        self.name, self.max_bytes = link.name, link.policy.max_bytes
        total, self._phases = _timeouts(request, link.policy.timeout, idle_timeout)
        self._countdown = Countdown(total, link.name)
        self.request = request
        request.extensions |= {"timeout": self._phases, UPSTREAM: link.name}
        self._added: dict[str, str] = {}
        self._report = link.policy.observer.begin(link.name, request, self._added)
        self._response: httpx.Response | None = None
        self._read_ahead = b""
        self._reads = 0
        self._has_slot = self._in_step = self._read_all = self.ended = False
        self._failure: BaseException | None = None

    async def timed(self, step: Callable[[], Awaitable[T]]) -> T:
        """Run `step()` under what is left of the timeout. If it fails, the attempt is over.

        The cancel scope closes when the step returns. One that stayed open between the pieces of
        a stream would cancel whatever code the caller happened to be running.
        """
        if self._in_step:
            return await step()
        self._in_step, deadline = True, self._countdown.remainder()
        try:
            try:
                with deadline:
                    return await step()
            except CallTimeout as error:
                if deadline.expired:
                    raise self._timeout(self._waiting_for(), error.seconds) from error.__cause__
                raise
        except BaseException as error:
            await self._end(error)
            raise
        finally:
            self._in_step = False

    async def finish(self, step: Callable[[], Awaitable[T]]) -> T:
        """Run the last step."""
        result = await self.timed(step)
        await self.aclose()
        return result

    async def prepare(self) -> None:
        """Wait for a connection's slot, and then work out the headers that we pass on."""
        slots = self._link.slots
        if slots.value:
            slots.acquire_nowait()
        else:
            try:
                with limited(self._phases.get("pool"), httpx.PoolTimeout):
                    await slots.acquire()
            except httpx.PoolTimeout as error:
                raise self._translate(error, "has no free connection") from None
        self._has_slot = True
        if (left := time_left()) == 0:
            await stop_if_late()
        if left < math.inf:
            self._added["x-request-timeout-ms"] = str(max(1, round(left * 1000)))
        headers = self.request.headers
        if (identifier := request_id.get()) and not has_header(headers, b"x-request-id"):
            self._added["x-request-id"] = identifier
        for name, value in self._added.items():
            headers[name] = value

    async def send(self) -> httpx.Response:
        """Return when the reply's head has come. Read its body from this attempt."""
        if isinstance(self.request.stream, httpx.ByteStream):
            self.request.read()  # So that `request.content` works, as transports expect.
        try:
            response = self._response = await self._link.network.handle_async_request(self.request)
        except httpx.TransportError as error:
            raise self._translate(error, "did not answer") from None
        self._pieces: AsyncIterator[bytes] = aiter(cast(httpx.AsyncByteStream, response.stream))
        # We sent our deadline in X-Request-Timeout-Ms, so this error is probably the upstream
        # obeying it. Wait for our own timer, so that the caller sees a timeout and not a 502.
        if response.status_code >= 400 and time_left() < 0.005:
            await anyio.sleep(0.01)
        return response

    async def receive(self) -> bytes:
        """The next piece of the raw body; empty at its end. Call it within a step."""
        if self._read_ahead:
            piece, self._read_ahead = self._read_ahead, b""
            return piece
        if self._read_all:
            return b""
        if self.ended:
            raise self._failure or httpx.StreamClosed()
        self._reads += 1
        # asyncio cancels a task only when it waits. If a transport always has data ready, this
        # task would never wait, and its timeout would never fire.
        if self._reads % 8 == 0:
            await checkpoint()
        try:
            async for piece in self._pieces:
                if piece:
                    return piece
        except httpx.TransportError as error:
            raise self._translate(error, "broke off its reply") from None
        self._read_all = True
        return b""

    async def peek(self) -> bytes:
        """The first few kilobytes of the raw body, which can still be received afterwards."""
        start = b""
        while len(start) < 4096 and (piece := await self.receive()):
            start += piece
        self._read_ahead = start
        return start

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if piece := await self.timed(self.receive):
            return piece
        raise StopAsyncIteration

    def hold(self, seconds: float) -> None:
        if isinstance(self._pieces, Body):
            self._pieces.hold(seconds)

    def hand_over(self) -> None:
        """From here the caller reads the body, at its own pace and in any task."""
        self._link.streams.add(self)
        self._countdown.follow_pauses()

    async def close_if_overdue(self) -> None:
        """For a stream that nobody is reading, and that may never be closed."""
        if not self._in_step and self._countdown.due < anyio.current_time():
            await self._end(self._timeout(httpx.ReadTimeout, self._countdown.seconds))

    async def aclose(self) -> None:
        refused = self._response is not None and self._response.status_code >= 400
        await self._end(UpstreamError(self.name, "refused") if refused else None)

    async def _end(self, error: BaseException | None) -> None:
        if self.ended:
            return
        self.ended = True
        # Only a timeout is kept, for the reader of an overdue stream. Any other error has been
        # raised already, and its traceback would keep the request's body in memory.
        if isinstance(error, CallTimeout) and not self._in_step:
            self._failure = error
        self._countdown.stop()
        self._link.streams.discard(self)
        try:
            if self._response is not None:
                await self._close_body(self._response)
        finally:
            if self._has_slot:
                self._link.slots.release()
            self._report(error, self._response.status_code if self._response else None)

    async def _close_body(self, response: httpx.Response) -> None:
        stream = cast(httpx.AsyncByteStream, response.stream)
        if isinstance(stream, Body):  # It closes at once, so it is spared the cost of a shield.
            await stream.aclose()
            return
        with bounded_cleanup(CLOSE_TIMEOUT, self.name):
            if isinstance(self._pieces, AsyncGenerator):
                await self._pieces.aclose()
            await stream.aclose()

    def check_size(self, size: int, what: str = "reply") -> None:
        if size > self.max_bytes:
            raise self.error(f"sent a {what} of more than {self.max_bytes} bytes")

    def error(
        self,
        what: str,
        reason: str = "",
        *,
        kind: type[httpx.RequestError] = httpx.DecodingError,
        transient: bool = False,
    ) -> UpstreamError:
        """An `UpstreamError` that is also httpx's `kind`, with no secret in its reason."""
        words, reason = reason[:4096], self.scrub(reason)
        error = also_httpx(UpstreamError, kind)(self.name, what, reason=reason, transient=transient)
        cast(httpx.RequestError, error).request = self.request
        error.words = words
        if reason:
            error.add_note(reason)
        return error

    def scrub(self, reason: str) -> str:
        return reason and scrub_echo(reason, self.request)

    def _translate(self, error: httpx.TransportError, what: str) -> Exception:
        if isinstance(error, UpstreamError | CallTimeout):
            return error  # It is another upstream's, whose reply was this request's body.
        kind = type(error)
        if isinstance(error, httpx.TimeoutException):
            seconds = self._phases.get(_PHASES.get(kind, "")) or self._countdown.seconds
            return self._timeout(kind, seconds)
        ours = isinstance(error, _OUR_OWN_FAULT)
        what = "could not be called" if ours else what
        return self.error(what, f"{kind.__name__}: {error}", kind=kind, transient=not ours)

    def _waiting_for(self) -> type[httpx.TimeoutException]:
        if not self._has_slot:
            return httpx.PoolTimeout
        kind = self.request.extensions.get(IF_TIME_RUNS_OUT, httpx.ReadTimeout)
        return cast(type[httpx.TimeoutException], kind)

    def _timeout(self, kind: type[httpx.RequestError], seconds: float) -> CallTimeout:
        error = also_httpx(CallTimeout, kind)(self.name, seconds)
        cast(httpx.RequestError, error).request = self.request
        return error


def has_header(headers: httpx.Headers, name: bytes) -> bool:
    """Quicker than `in`, which first decodes every header."""
    return name in [each.lower() for each, _ in headers.raw]


def _timeouts(
    request: httpx.Request, default: float, idle_timeout: float | None
) -> tuple[float, dict[str, float]]:
    """The longest of httpx's four timeouts is the total. Shorter ones still limit their phases."""
    given: Mapping[str, float | None] = request.extensions.get("timeout", {})
    limits = {phase: math.inf if each is None else each for phase, each in given.items()}
    total = max(limits.values(), default=default)
    if idle_timeout is not None:
        limits["read"] = min(idle_timeout, limits.get("read", math.inf))
    return total, {phase: seconds for phase, seconds in limits.items() if seconds < total}
