"""One upstream service: an `httpx.AsyncClient` with total timeouts, limits and safe retries."""

import ssl
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypedDict, TypeVar, Unpack, cast

import anyio
import httpx
from pydantic_core import to_json

from ..concurrency.cleanup import bounded_cleanup
from .attempt import CLOSE_TIMEOUT, has_header
from .errors import upstream_fault
from .inflate import ACCEPT_ENCODING
from .network.connections import open_connections
from .policy import Policy
from .reply import Reply
from .streamed import GeneratedBody
from .transport import REPEATABLE, TIDY_EVERY, PolicyTransport, Read, sending
from .urls import extend

__all__ = ["Options", "Policy", "Upstream", "open_upstream"]

T = TypeVar("T")
Value = str | int | float | bool | None
Params = httpx.QueryParams | Mapping[str, Value | Sequence[Value]]


_DEFAULTS = Policy()


class Options(TypedDict, total=False):
    """Each means what it does to `httpx.AsyncClient`."""

    headers: Mapping[str, str] | None
    auth: httpx.Auth | tuple[str, str] | None
    event_hooks: Mapping[str, list[Callable[..., Any]]]
    follow_redirects: bool
    verify: ssl.SSLContext | bool
    transport: httpx.AsyncBaseTransport


class Upstream(httpx.AsyncClient):
    """One service that we call. Get it from `open_upstream`, and share it between requests.

    It works as httpx's docs say, with these differences:

    - A timeout is for each attempt in total, body included. Its error is httpx's, and is also a
      `CallTimeout`. Any other failure is httpx's error and also an `UpstreamError`.
    - A reply that is read whole has a size limit. `stream()` has none, and runs in flat memory.
    - GET, HEAD and OPTIONS are retried after a passing failure, and so is a call with
      `extensions={"repeatable": True}`. A streamed body is never sent twice.
    - No cookie is kept, and a redirect to another origin gets no header that may be a credential.
    - Each call passes on the request's id and the time that is left.

    Cancelling a call closes its connection, but the upstream may still do the work.

    `get_json`, `post_json` and `call` take less CPU than httpx's methods, and raise
    `UpstreamError` for a status outside 2xx.
    """

    def __init__(
        self,
        name: str,
        url: httpx.URL,
        policy: Policy,
        network: httpx.AsyncBaseTransport,
        options: Options,
    ) -> None:
        self.name = name
        self.url = url.copy_with(userinfo=b"", fragment=None)
        """As it was given. `base_url` has a slash added, so `post("")` would go elsewhere."""
        self._policy_transport = PolicyTransport(name, policy, network)
        self._fixed_cookies = _FixedCookies()
        headers = httpx.Headers({"Accept-Encoding": ACCEPT_ENCODING})
        if url.userinfo:
            login = b64encode(f"{url.username}:{url.password}".encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        headers.update(options.get("headers"))
        super().__init__(
            base_url=self.url.copy_with(query=None),
            headers=headers,
            timeout=policy.timeout,
            transport=self._policy_transport,
            auth=options.get("auth"),
            event_hooks=options.get("event_hooks"),
            follow_redirects=options.get("follow_redirects", False),
        )

    async def get_json(self, path: str = "", params: Params | None = None) -> Any:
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
        params: Params | None = None,
        json: object = None,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
    ) -> T:
        """Send a request, and return what `await read(reply)` makes of a 2xx reply.

        `path` is text that is added to the upstream's URL, and cannot lead out of it. `read` runs
        inside the attempt's timeout, and the reply is closed when it returns. Only a `repeatable`
        call is retried, and never after a timeout or `Reply.progress()`.
        """
        query = self.params.merge(params) if self.params else params and httpx.QueryParams(params)
        url = extend(self.url, path, str(query or ""))
        body = b"" if json is None else to_json(json)
        sent = httpx.Headers(self.headers)
        if not has_header(sent, b"host"):
            sent["Host"] = url.netloc.decode()
        if body:
            sent.setdefault("Content-Type", "application/json")
        if headers:
            sent.update(headers)
        if body or method != "GET":
            sent["Content-Length"] = str(len(body))
        transport = self._policy_transport
        send = self._call_by_httpx if self._needs_httpx() else transport.call

        def once() -> Awaitable[T]:
            # With `stream=`, httpx skips working out the headers that are set already.
            request = httpx.Request(
                method,
                url,
                headers=sent,
                cookies=self.cookies,
                stream=httpx.ByteStream(body),
                extensions={"timeout": self.timeout.as_dict(), REPEATABLE: False},
            )
            return send(request, read)

        return await (transport.retrier.run(once) if repeatable else once())

    def _needs_httpx(self) -> bool:
        hooks = any(self.event_hooks.values())
        return bool(self.auth or hooks or self.follow_redirects or self.is_closed)

    async def _call_by_httpx(self, request: httpx.Request, read: Read[T]) -> T:
        request.read()
        try:
            response = await self.send(request, stream=True)
        except (httpx.HTTPStatusError, httpx.TooManyRedirects) as error:  # The first is a hook's.
            raise upstream_fault(error) or error from None
        return await self._policy_transport.finish_call(response, read)

    def build_request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Request:
        request = super().build_request(method, url, **options)
        # httpx cannot keep a query in its base URL, such as `?api-version=1`.
        if self.url.query and httpx.URL(url).is_relative_url:
            query = b"&".join(filter(None, (self.url.query, request.url.query)))
            request.url = request.url.copy_with(query=query)
        if isinstance(content := options.get("content"), AsyncGenerator):
            request.stream = GeneratedBody(cast(httpx.AsyncByteStream, request.stream), content)
        return request

    async def send(
        self, request: httpx.Request, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        token = sending.set((request, stream))
        try:
            return await super().send(request, stream=stream, **options)
        finally:
            sending.reset(token)

    @property
    def cookies(self) -> httpx.Cookies:
        return self._fixed_cookies

    @cookies.setter
    def cookies(self, cookies: Any) -> None:
        self._fixed_cookies = _FixedCookies(cookies)

    async def keep_tidy(self) -> None:
        """Until cancelled, close idle connections, and streams that were left past their timeout.

        Without it they are closed by the next call.
        """
        while True:
            await anyio.sleep(TIDY_EVERY)
            await self._policy_transport.tidy()


class _FixedCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """The client is shared, so one user's cookie would go out with the next user's call."""


@asynccontextmanager
async def open_upstream(
    name: str, url: str, policy: Policy = _DEFAULTS, **options: Unpack[Options]
) -> AsyncIterator[Upstream]:
    """Yield an `Upstream` with connections of its own, which are closed when the block ends.

    Nothing connects until the first call. `name` is what errors, logs and metrics call it, so that
    they need not show the URL. `headers` go with every call, and are blanked in logged errors. The
    standard proxy and certificate variables apply, unless you give a `transport` of your own. The
    policy applies on top of that, and it is closed with the upstream.
    """
    parsed = httpx.URL(url)
    network = options.get("transport")
    if network is None:
        verify = options.get("verify", True)
        network = await open_connections(parsed, verify, policy.max_connections)
    elif "verify" in options:
        raise ValueError("`verify` has no effect on your own transport: give it to that instead")
    upstream = Upstream(name, parsed, policy, network, options)
    try:
        yield upstream
    finally:
        with bounded_cleanup(CLOSE_TIMEOUT, name):
            await upstream.aclose()
