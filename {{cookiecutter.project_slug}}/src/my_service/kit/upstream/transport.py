"""What `httpx.AsyncClient` sends its requests to: attempts, and as many of them as are safe."""

import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import TypeVar

import anyio
import httpx

from ..concurrency.arguments import check_limit
from ..concurrency.deadlines import Deadline, call_timeout
from .attempt import Attempt, Link
from .errors import PLAIN_HEADERS, UPSTREAM, UpstreamError
from .inflate import inflated
from .network.connections import Connections, Origin
from .policy import Policy
from .reply import Reply, once
from .retries import Retrier, is_transient, parse_retry_after
from .streamed import ATTEMPT, StreamedResponse

T = TypeVar("T")
Read = Callable[[Reply], Awaitable[T]]

REPEATABLE = "repeatable"
# httpx copies a request's extensions to those that follow a redirect.
_FIRST_OF_THE_CHAIN = "first_of_the_chain"

sending: ContextVar[tuple[httpx.Request, bool] | None] = ContextVar("sending", default=None)
"""The arguments of the `send` that is under way: its request, and whether it streams."""

TIDY_EVERY = 1.0
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})


class PolicyTransport(httpx.AsyncBaseTransport):
    def __init__(self, name: str, policy: Policy, network: httpx.AsyncBaseTransport) -> None:
        check_limit(policy.max_connections, "max_connections")
        slots = anyio.Semaphore(policy.max_connections, fast_acquire=True)
        self._link = Link(name, policy, network, slots, set())
        self.retrier = Retrier(policy.attempts, partial(policy.observer.retry, name))
        self._tidied = anyio.current_time()
        policy.observer.pool(name, lambda: policy.max_connections - slots.value)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        asked, streams = sending.get() or (request, False)
        if request is not asked:  # An auth flow may make a new one, without the call's options.
            _inherit_options(request, asked)
        _drop_credentials_if_redirected(request)
        request.extensions[UPSTREAM] = self._link.name
        respond = partial(self._respond, request, streams)
        if not _may_repeat(request):
            return await respond()
        try:
            return await self.retrier.run(partial(self._or_refuse, respond), _close_refusal)
        except _Refusal as last:
            return last.response

    async def _or_refuse(self, respond: Callable[[], Awaitable[httpx.Response]]) -> httpx.Response:
        response = await respond()
        status, words = response.status_code, b""
        if status == 429:
            attempt: Attempt | None = response.extensions.get(ATTEMPT)
            words = await _first_words(attempt, response) if attempt else response.content
        if is_transient(status, response.headers, words):
            raise _Refusal(self._link.name, response)
        return response

    async def _respond(self, request: httpx.Request, streams: bool) -> httpx.Response:
        await self._tidy_if_due()
        # A copy, or a redirect or a second `send` would carry this attempt's headers.
        own = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions=request.extensions,
        )
        attempt = Attempt(self._link, own, self._link.policy.idle_timeout)
        if streams:
            return await attempt.timed(partial(_streamed, attempt))
        return await attempt.finish(partial(_buffered, attempt))

    async def call(self, request: httpx.Request, read: Read[T]) -> T:
        """One attempt at `Upstream.call`, without the cost of `httpx.AsyncClient`."""
        await self._tidy_if_due()
        attempt = Attempt(self._link, request, None)

        async def exchange() -> T:
            await attempt.prepare()
            with self._idle_timeout() as idle:
                return await _read_success(Reply(attempt, await attempt.send(), idle), read)

        return await attempt.finish(exchange)

    async def finish_call(self, response: httpx.Response, read: Read[T]) -> T:
        """The rest of an `Upstream.call` that `httpx.AsyncClient` has sent, as a stream."""
        attempt: Attempt = response.extensions[ATTEMPT]

        async def exchange() -> T:
            with self._idle_timeout() as idle:
                return await _read_success(Reply(attempt, response, idle), read)

        return await attempt.finish(exchange)

    def _idle_timeout(self) -> AbstractContextManager[Deadline | None]:
        name, seconds = self._link.name, self._link.policy.idle_timeout
        return nullcontext() if seconds is None else call_timeout(seconds, f"{name} (idle)")

    async def _tidy_if_due(self) -> None:
        if anyio.current_time() > self._tidied + TIDY_EVERY or not self._link.slots.value:
            await self.tidy()

    async def tidy(self) -> None:
        self._tidied = anyio.current_time()
        for attempt in list(self._link.streams):
            await attempt.close_if_overdue()
        if isinstance(self._link.network, Connections):
            await self._link.network.close_expired()

    async def aclose(self) -> None:
        try:
            for attempt in list(self._link.streams):
                await attempt.aclose()
        finally:
            await self._link.network.aclose()


async def _buffered(attempt: Attempt) -> httpx.Response:
    began = time.perf_counter()
    await attempt.prepare()
    head = await attempt.send()
    body = httpx.ByteStream(await Reply(attempt, head).read())
    response = httpx.Response(head.status_code, stream=body, extensions=head.extensions)
    response.read()  # Before it has its headers, or httpx would inflate the body a second time.
    response.headers = head.headers
    response.elapsed = timedelta(seconds=time.perf_counter() - began)
    return response


async def _streamed(attempt: Attempt) -> httpx.Response:
    await attempt.prepare()
    head = await attempt.send()
    attempt.hand_over()
    extensions = head.extensions | {ATTEMPT: attempt}
    return StreamedResponse(
        head.status_code, headers=head.headers, stream=attempt, extensions=extensions
    )


async def _read_success(reply: Reply, read: Read[T]) -> T:
    if not 200 <= reply.status < 300:
        raise await reply.refusal()
    return await read(reply)


class _Refusal(UpstreamError):
    """Carries a reply through the retrier. The caller gets the last one as it is."""

    def __init__(self, name: str, response: httpx.Response) -> None:
        wait = parse_retry_after(response.headers)
        super().__init__(name, "refused", transient=True, retry_after=wait)
        self.response = response


async def _close_refusal(error: Exception) -> None:
    """Or a stream would keep its connection while we wait to retry."""
    if isinstance(error, _Refusal):
        await error.response.aclose()


async def _first_words(attempt: Attempt, response: httpx.Response) -> bytes:
    """Of a stream, whose caller can still read all of it."""
    start = await attempt.timed(attempt.peek)
    with suppress(UpstreamError):
        return await inflated(once(start), response.headers, attempt)()
    return b""


def _inherit_options(request: httpx.Request, asked: httpx.Request) -> None:
    request.extensions.setdefault("timeout", asked.extensions.get("timeout", {}))
    if REPEATABLE in asked.extensions and request.url.path == asked.url.path:
        request.extensions.setdefault(REPEATABLE, asked.extensions[REPEATABLE])


def _may_repeat(request: httpx.Request) -> bool:
    # Bytes, and forms whose files can be rewound, have a length and can be read without waiting.
    # A second reading of an async iterator would send only what the first had left.
    return (
        bool(request.extensions.get(REPEATABLE, request.method in _SAFE_METHODS))
        and isinstance(request.stream, httpx.SyncByteStream)
        and "transfer-encoding" not in request.headers
    )


def _drop_credentials_if_redirected(request: httpx.Request) -> None:
    """httpx drops only Authorization and Cookie, and would hand on a header such as X-Api-Key."""
    first_request, first_url = request.extensions.get(_FIRST_OF_THE_CHAIN, (None, None))
    if first_request is None or first_request() is request:
        request.extensions[_FIRST_OF_THE_CHAIN] = weakref.ref(request), request.url
        return
    first, now = Origin.of(first_url), Origin.of(request.url)
    to_https = first == ("http", now.host, 80) and now == ("https", first.host, 443)
    if first != now and not to_https:
        for name in set(request.headers) - PLAIN_HEADERS:
            del request.headers[name]
