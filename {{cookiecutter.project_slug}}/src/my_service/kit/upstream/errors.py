"""One error type for everything that an upstream can do wrong, with no secret in it."""

import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast
from urllib.parse import parse_qsl, unquote_plus

import httpx

from ..concurrency.deadlines import CallTimeout
from ..problems import Problem, own_problem, translates_foreign_errors

E = TypeVar("E", bound=Exception)

UPSTREAM = "upstream"
"""The extension of a request that holds its upstream's name."""
PLAIN_HEADERS = frozenset(
    {"accept", "accept-encoding", "accept-language", "cache-control", "connection", "host"}
    | {"content-encoding", "content-length", "content-type", "transfer-encoding", "user-agent"}
    | {"if-match", "if-modified-since", "if-none-match", "if-range", "if-unmodified-since", "range"}
    | {"traceparent", "x-request-id", "x-request-timeout-ms"}
)
"""Any other header may hold a credential."""
_REASON_LENGTH = 300
_ECHO_LENGTH = 12
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")


class UpstreamError(Exception):
    """An upstream did not answer, refused, or sent a reply that cannot be used.

    If it leaves a route, the client gets a 502 with this message, which names the upstream and
    nothing private. `status` is the reply's status, if that was the fault. `reason` is for the log,
    and may name an address. `transient` says whether another attempt might work.
    """

    def __init__(
        self,
        upstream: str,
        what: str,
        *,
        reason: str = "",
        status: int | None = None,
        transient: bool = False,
        retry_after: float = 0,
    ) -> None:
        super().__init__(f"{upstream} {what}")
        self.upstream, self.reason, self.status = upstream, reason, status
        self.transient, self.retry_after = transient, retry_after
        self.words = ""
        """The start of what the upstream said, to tell errors apart by. It is not fit to log."""


_joined: dict[tuple[type, type], Any] = {}


def also_httpx(ours: type[E], theirs: type[httpx.RequestError]) -> type[E]:
    """A class that both `except CallTimeout` and `except httpx.ReadTimeout` catch, for example."""
    if (ours, theirs) not in _joined:
        _joined[ours, theirs] = type(theirs.__name__, (ours, theirs), {"__module__": __name__})
    return cast(type[E], _joined[ours, theirs])


def upstream_fault(error: BaseException) -> UpstreamError | CallTimeout | None:
    """What an error stands for, if it is httpx's, or an SDK's that was raised over one of httpx's.

    Their own words hold the URL, and an upstream's text that has not been scrubbed.
    """
    if isinstance(error, UpstreamError | CallTimeout):
        return error
    try:
        request = getattr(error, "request", None)
    except RuntimeError:  # httpx's error was raised by hand, without one.
        request = httpx.Request("GET", "")
    # SDKs keep the request on their errors too. A bug in an `except` block has none.
    if not isinstance(request, httpx.Request):
        return None
    name = request.extensions.get(UPSTREAM, "an upstream")
    if isinstance(response := getattr(error, "response", None), httpx.Response):
        status, words = response.status_code, b""
        with suppress(httpx.ResponseNotRead):
            words = response.content[:4096]
        reason = scrub_echo(words.decode(errors="replace"), request)
        return UpstreamError(name, f"answered {status}", reason=reason, status=status)
    if not isinstance(error, httpx.HTTPError) and error.__cause__:
        return upstream_fault(error.__cause__)
    reason = scrub_echo(f"{type(error).__name__}: {error}", request)
    return UpstreamError(name, "did not answer", reason=reason)


@own_problem.register
def _as_problem(error: UpstreamError) -> Problem:
    fields = {"upstream": error.upstream, "reason": error.reason}
    return Problem(502, "upstream_error", str(error)).logged_with(fields)


@translates_foreign_errors
def _httpxs_errors(error: BaseException) -> Problem | None:
    fault = upstream_fault(error)
    return None if fault is None else own_problem(fault)


def scrub_echo(reason: str, request: httpx.Request) -> str:
    """`scrub`, for an upstream's words about this request."""
    headers = [value for name, value in request.headers.items() if name not in PLAIN_HEADERS]
    logins = [_login_in(value) for value in headers if value.startswith("Basic ")]
    url, body = request.url, b""
    with suppress(httpx.RequestNotRead):
        body = request.content
    secrets = [*secrets_in([url.password, *logins, *headers]), *_values_in(url.query)]
    if request.headers.get("content-type") == "application/x-www-form-urlencoded":
        secrets += _values_in(body[:65536])
    # The path counts as something that we sent, because a webhook keeps its secret there.
    sent = url.raw_path + "\n".join([unquote_plus(url.raw_path.decode()), *headers]).encode()
    return scrub(reason, secrets=secrets, sent=sent + body)


def _login_in(header: str) -> str:
    with suppress(ValueError):
        return b64decode(header.removeprefix("Basic ")).decode().partition(":")[2]
    return ""


def _values_in(query: bytes) -> list[str]:
    return [value for _, value in parse_qsl(query.decode(errors="replace"))]


def secrets_in(values: Iterable[str]) -> list[str]:
    """Each word of these headers or arguments that could be a credential, longest first."""
    words = {word for value in values for word in (value, *re.split(r'[\s;,="]+', value))}
    return sorted(words, key=len, reverse=True)


def scrub(reason: str, *, secrets: Iterable[str], sent: bytes) -> str:
    """Shorten an upstream's words, and blank any credential or echo of what it was sent."""
    reason = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), reason[: _REASON_LENGTH * 14])
    # An escaped emoji has become two surrogates. Join them, so that it matches what we sent.
    reason = reason.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    reason = reason.replace("\\/", "/")  # Some JSON writers escape it, and base64 is full of it.
    for secret in secrets:
        if len(secret) > 3:  # Anything shorter would blank parts of ordinary words.
            reason = reason.replace(secret, "***")
    # Search only the two ends of a large request, which are the parts that upstreams quote.
    haystack = (sent[:65536] + sent[-65536:]).decode(errors="replace")
    reason = reason[:_REASON_LENGTH]
    kept = list(reason)
    for start in range(len(reason) - _ECHO_LENGTH + 1):
        if reason[start : start + _ECHO_LENGTH] in haystack:
            kept[start : start + _ECHO_LENGTH] = "*" * _ECHO_LENGTH
    return "".join(kept)
