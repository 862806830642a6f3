"""One error type for everything that an upstream can do wrong, with no secret in it."""

import re
from collections.abc import Iterable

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


def describe(error: Exception) -> str:
    """The error's type and words, for the log.

    aiohttp puts URLs and headers in an error's `repr`, and in its `str` if it has a status.
    """
    if status := getattr(error, "status", None):
        return f"{type(error).__name__}: {status} {getattr(error, 'message', '')}"
    return f"{type(error).__name__}: {error}"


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
