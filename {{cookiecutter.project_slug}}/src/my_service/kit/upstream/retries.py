"""The one place that retries.

A timeout is not retried. The upstream is probably overloaded and may still be doing the work,
and the caller has already waited as long as it said it would.
"""

import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import anyio
import httpx

from ..concurrency.arguments import check_limit
from ..concurrency.deadlines import time_left
from ..concurrency.grace import is_cleaning_up
from .errors import UpstreamError

T = TypeVar("T")

FIRST_BACKOFF = 0.1
LONGEST_BACKOFF = 5.0
LONGEST_RETRY_AFTER = 120.0
# Retries are paid from an allowance, so a failing upstream gets 110% of its load, not 300%.
# The reserve refills with time too, so that a quiet service gets all its attempts.
RETRIES_PER_CALL = 0.1
RETRIES_PER_SECOND = 1.0
RESERVE = 20.0
# The 520s are Cloudflare's for a server that it cannot reach, and Anthropic's "overloaded".
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 530)})


class Retrier:
    """Retries for one upstream, or one kind of call. Give it only work that is safe to repeat."""

    def __init__(self, attempts: int, on_retry: Callable[[], object] = lambda: None) -> None:
        check_limit(attempts, "attempts")
        self._attempts, self._on_retry = attempts, on_retry
        self._allowance = RESERVE
        self._refilled = anyio.current_time()

    async def run(
        self,
        attempt: Callable[[], Awaitable[T]],
        before_retry: Callable[[UpstreamError], Awaitable[None]] | None = None,
    ) -> T:
        """Try again after a transient `UpstreamError` or a `ConnectionError`."""
        self._allowance = min(RESERVE, self._allowance + RETRIES_PER_CALL)
        made = 0
        while True:
            made += 1
            try:
                return await attempt()
            except UpstreamError as error:
                wait = error.retry_after + _backoff(made)
                if not (error.transient and self._may_retry(made, wait)):
                    # Mark it as final. Otherwise an enclosing retrier, such as that of a caller,
                    # would multiply the attempts.
                    error.transient = False
                    raise
                if before_retry is not None:
                    await before_retry(error)
            except ConnectionError:
                if not self._may_retry(made, wait := _backoff(made)):
                    raise
            self._allowance -= 1
            self._on_retry()
            await anyio.sleep(wait)

    def _may_retry(self, made: int, wait: float) -> bool:
        now = anyio.current_time()
        earned, self._refilled = (now - self._refilled) * RETRIES_PER_SECOND, now
        self._allowance = min(RESERVE, self._allowance + earned)
        return (
            made < self._attempts
            and not is_cleaning_up()
            and wait < min(time_left(), LONGEST_RETRY_AFTER)
            and self._allowance >= 1
        )


def _backoff(made: int) -> float:
    ceiling = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2 ** min(made - 1, 16))
    return random.uniform(ceiling / 4, ceiling)


def is_transient(status: int, headers: httpx.Headers, body: bytes) -> bool:
    """Whether the same request might get a better answer soon."""
    return (
        status in TRANSIENT_STATUSES
        and headers.get("x-should-retry") != "false"
        and b"insufficient_quota" not in body  # A 429 that lasts until somebody pays.
    )


def parse_retry_after(headers: httpx.Headers) -> float:
    """Seconds from `Retry-After-Ms`, or `Retry-After` in either of its forms; otherwise 0."""
    with suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(value := headers.get("retry-after", ""))
        return max(0.0, mktime_tz(date) - time.time() if date else float(value))
    return 0.0
