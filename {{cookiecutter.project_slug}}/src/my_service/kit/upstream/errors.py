"""One error type for everything that an upstream can do wrong, with no secret in it."""

import re
from collections.abc import Iterable

_REASON_LENGTH = 300
_ECHO_LENGTH = 12
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")


class UpstreamError(Exception):
    """The message is safe for clients. `reason` is for the log, and may name an address."""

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
    """Not its `repr`, or the `str` of one with a status: aiohttp puts URLs and headers there."""
    if status := getattr(error, "status", None):
        return f"{type(error).__name__}: {status} {getattr(error, 'message', '')}"
    return f"{type(error).__name__}: {error}"


def secrets_in(values: Iterable[str]) -> list[str]:
    """Each word of these headers or arguments that could be a credential, longest first."""
    words = {word for value in values for word in (value, *re.split(r'[\s;,="]+', value))}
    return sorted((word for word in words if len(word) > 3), key=len, reverse=True)


def scrub(reason: str, *, secrets: Iterable[str], sent: bytes) -> str:
    """Shorten an upstream's words, and blank any credential or echo of what it was sent."""
    reason = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), reason[: _REASON_LENGTH * 14])
    reason = reason.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Join pairs.
    reason = reason.replace("\\/", "/")  # Some JSON writers escape it, and base64 is full of it.
    for secret in secrets:
        reason = reason.replace(secret, "***")
    # Echoes come from the start or the end of a request, and this bounds the search.
    haystack = (sent[:65536] + sent[-65536:]).decode(errors="replace")
    reason = reason[:_REASON_LENGTH]
    kept = list(reason)
    for start in range(len(reason) - _ECHO_LENGTH + 1):
        if reason[start : start + _ECHO_LENGTH] in haystack:
            kept[start : start + _ECHO_LENGTH] = "*" * _ECHO_LENGTH
    return "".join(kept)
