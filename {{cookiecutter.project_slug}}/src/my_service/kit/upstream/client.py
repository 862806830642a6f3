"""One upstream service, called with a total timeout, a size limit and its own connections.

It drives httpx's transports directly. `AsyncClient` would add a cookie jar shared between
users, and a `timeout=` that applies to each read, which a dripping reply never trips.
"""

import math
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote_plus

import anyio
import httpx
from pydantic_core import to_json

from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.deadlines import Deadline, call_timeout, stop_if_late, time_left
from ..context import request_id
from .errors import UpstreamError, describe, scrub, secrets_in
from .pool import CLOSE_TIMEOUT, Pool, open_pool
from .reply import Reply
from .retries import Retrier, parse_retry_after
from .urls import extend

T = TypeVar("T")
Read = Callable[[Reply], Awaitable[T]]

_TRANSIENT_STATUSES = frozenset({429, 500, 502, 503, 504})
# Any other header may hold a credential.
_PLAIN_HEADERS = frozenset(
    {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}
    | {"traceparent", "x-request-id", "x-request-timeout-ms"}
)


class Observer:
    """Where metrics and traces plug in. This one does nothing."""

    def attempt(self, name: str, headers: dict[str, str]) -> AbstractContextManager[object]:
        """Entered around each attempt. It may add to the headers."""
        return nullcontext()

    def retry(self, name: str) -> None:
        pass

    def pool(self, name: str, pool: Pool) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits for one upstream. Durations are seconds."""

    timeout: float = 10
    """One attempt in total: the wait for a connection, and the whole body."""
    idle_timeout: float | None = None
    """The longest wait between two calls of `Reply.progress()`."""
    attempts: int = 3
    """For a call that may be repeated, the first attempt included."""
    max_connections: int = 1000
    """Further calls wait for a connection, within their timeout."""
    max_bytes: int = 8 * 1024 * 1024
    """For a reply that is read whole, after it has been inflated."""
    observer: Observer = field(default_factory=Observer)


class Upstream:
    """One service that we call. Get it from `open_upstream`, and share it between requests.

    A call raises `CallTimeout` if an attempt takes longer than the policy allows, and
    `UpstreamError` for no answer, a status outside 2xx, or a reply that is damaged or too large.
    Cancelling a call closes its connection, but the upstream may still do the work. Each call
    passes on the request's id and the time that is left. No cookie is kept and no redirect is
    followed.
    """

    def __init__(
        self, name: str, url: httpx.URL, headers: Mapping[str, str], policy: Policy, pool: Pool
    ) -> None:
        self.name = name
        self._policy, self._pool = policy, pool
        self._url = url.copy_with(userinfo=b"", fragment=None)
        self._headers = {"host": url.netloc.decode(), "accept-encoding": "gzip"}
        self._headers["user-agent"] = f"python-httpx/{httpx.__version__}"
        given = {key.lower(): value for key, value in headers.items()}
        if url.userinfo:
            login = b64encode(f"{url.username}:{url.password}".encode()).decode()
            given.setdefault("authorization", f"Basic {login}")
        self._headers |= given
        self._password = url.password
        self._retrier = Retrier(policy.attempts, partial(policy.observer.retry, name))

    async def get_json(self, path: str = "", params: Mapping[str, str] | None = None) -> Any:
        """GET, and parse the reply. A passing failure is retried. A 204 gives None."""
        return await self.call("GET", path, Reply.json, params=params, repeatable=True)

    async def post_json(
        self,
        path: str,
        json: object,
        *,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
    ) -> Any:
        """POST JSON, and parse the reply. It is sent once, unless you say it is `repeatable`."""
        return await self.call(
            "POST", path, Reply.json, json=json, headers=headers, repeatable=repeatable
        )

    async def call(
        self,
        method: str,
        path: str,
        read: Read[T],
        *,
        params: Mapping[str, str] | None = None,
        json: object = None,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
    ) -> T:
        """Send a request, and return what `await read(reply)` makes of a 2xx reply.

        `path` is added to the upstream's URL. `read` runs inside the attempt's timeout, and the
        reply is closed when it returns. Only a `repeatable` call is retried: after a connection
        error, a 429, 500, 502, 503 or 504, and never after a timeout or `Reply.progress()`.
        """
        body = b"" if json is None else to_json(json)
        sent = self._headers | {key.lower(): value for key, value in (headers or {}).items()}
        if body:
            sent.setdefault("content-type", "application/json")
        if body or method != "GET":
            sent["content-length"] = str(len(body))
        attempt = partial(self._attempt, method, extend(self._url, path, params), sent, body, read)
        return await (self._retrier.run(attempt) if repeatable else attempt())

    async def _attempt(
        self, method: str, url: httpx.URL, headers: dict[str, str], body: bytes, read: Read[T]
    ) -> T:
        policy = self._policy
        with policy.observer.attempt(self.name, headers), call_timeout(policy.timeout, self.name):
            transport = await self._pool.borrow()
            try:
                if (left := time_left()) == 0:
                    await stop_if_late()
                if left < math.inf:
                    headers["x-request-timeout-ms"] = str(max(1, round(left * 1000)))
                if identifier := request_id.get():
                    headers["x-request-id"] = identifier
                # With `stream=`, httpx skips working out the headers that are set already.
                request = httpx.Request(method, url, headers=headers, stream=httpx.ByteStream(body))
                request.read()
                with self._idle_timeout() as idle:
                    result = await self._exchange(transport, request, read, idle)
            except BaseException:
                with bounded_cleanup(CLOSE_TIMEOUT, self.name):
                    await self._pool.discard(transport)
                raise
            self._pool.give_back(transport)
            return result

    def _idle_timeout(self) -> AbstractContextManager[Deadline | None]:
        seconds = self._policy.idle_timeout
        return nullcontext() if seconds is None else call_timeout(seconds, f"{self.name} (idle)")

    async def _exchange(
        self,
        transport: httpx.AsyncBaseTransport,
        request: httpx.Request,
        read: Read[T],
        idle: Deadline | None,
    ) -> T:
        clean = partial(self._scrub, request)
        try:
            response = await transport.handle_async_request(request)
        except Exception as error:  # Each transport lets some errors of its own through.
            reason = clean(describe(error))
            raise UpstreamError(
                self.name, "did not answer", reason=reason, transient=True
            ) from None
        limit = self._policy.max_bytes
        reply = Reply(response, name=self.name, max_bytes=limit, scrub=clean, idle=idle)
        try:
            if not response.is_success:
                raise await _refusal(reply)
            result = await read(reply)
            await reply.aclose()
        except BaseException:
            with bounded_cleanup(CLOSE_TIMEOUT, self.name):
                await reply.aclose()
            raise
        return result

    def _scrub(self, request: httpx.Request, reason: str) -> str:
        headers = [value for name, value in request.headers.items() if name not in _PLAIN_HEADERS]
        secrets = [*secrets_in([self._password, *headers]), *request.url.params.values()]
        # The path counts as something that we sent, because a webhook keeps its secret there.
        target = request.url.raw_path
        sent = target + "\n".join([unquote_plus(target.decode()), *headers]).encode()
        return scrub(reason, secrets=secrets, sent=sent + request.content)


async def _refusal(reply: Reply) -> UpstreamError:
    # We sent our deadline in X-Request-Timeout-Ms, so this error is probably the upstream obeying
    # it. Wait for our own timer, so that the caller sees a timeout and not a 502.
    if time_left() < 0.005:
        await anyio.sleep(0.01)
    words = b""
    # The body only adds detail to the log, so do not wait long for it, or fail over it.
    with anyio.move_on_after(0.1), suppress(UpstreamError):
        while len(words) < 4096 and (chunk := await reply.receive()):
            words += chunk
    error = reply.error(
        f"answered {reply.status}",
        words.decode(errors="replace"),
        transient=reply.status in _TRANSIENT_STATUSES,
    )
    error.status = reply.status
    error.retry_after = parse_retry_after(reply.headers.get("retry-after", ""))
    return error


@asynccontextmanager
async def open_upstream(
    name: str, url: str, policy: Policy = Policy(), *, headers: Mapping[str, str] | None = None
) -> AsyncIterator[Upstream]:
    """Yield an `Upstream` with connections of its own, which are closed when the block ends.

    Nothing connects until the first call. `name` is what errors, logs and metrics call it, so that
    they need not show the URL. `headers` go with every call, and are blanked in logged errors. The
    standard proxy and certificate variables apply.
    """
    parsed = httpx.URL(url)
    async with open_pool(parsed, policy.max_connections) as pool:
        policy.observer.pool(name, pool)
        yield Upstream(name, parsed, headers or {}, policy, pool)
