"""The one place that retries.

A timeout is not retried. The upstream is probably overloaded and may still be doing the work,
and the caller has already waited as long as it said it would.
"""

import random
import time
from collections.abc import Awaitable, Callable
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import anyio
import tenacity

from ..concurrency.arguments import check_limit
from ..concurrency.deadlines import time_left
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


class Retrier:
    """Retries for one upstream, or one kind of call. Give it only work that is safe to repeat."""

    def __init__(self, attempts: int, on_retry: Callable[[], object] = lambda: None) -> None:
        check_limit(attempts, "attempts")
        self._attempts, self._on_retry = attempts, on_retry
        self._allowance = RESERVE
        self._refilled = anyio.current_time()

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        self._allowance = min(RESERVE, self._allowance + RETRIES_PER_CALL)
        try:
            # The first attempt runs without tenacity. Nearly all succeed, and setting it up is
            # costly.
            return await attempt()
        except (UpstreamError, ConnectionError) as error:
            failures = [error]

        async def resume() -> T:
            if failures:
                raise failures.pop()
            return await attempt()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=_backoff,
            stop=self._must_stop,
            sleep=anyio.sleep,
            before_sleep=lambda state: self._spend(),
            reraise=True,
        )
        try:
            return await retrying(resume)
        except UpstreamError as error:
            # Mark it as final. Otherwise an enclosing retrier, such as that of a caller, would
            # multiply the attempts.
            error.transient = False
            raise

    def _must_stop(self, state: tenacity.RetryCallState) -> bool:
        now = anyio.current_time()
        earned, self._refilled = (now - self._refilled) * RETRIES_PER_SECOND, now
        self._allowance = min(RESERVE, self._allowance + earned)
        return (
            state.attempt_number >= self._attempts
            or state.upcoming_sleep >= min(time_left(), LONGEST_RETRY_AFTER)
            or self._allowance < 1
        )

    def _spend(self) -> None:
        self._allowance -= 1
        self._on_retry()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, UpstreamError):
        return error.transient
    return isinstance(error, ConnectionError)


def _backoff(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    ceiling = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2 ** min(state.attempt_number - 1, 16))
    asked = error.retry_after if isinstance(error, UpstreamError) else 0
    return asked + random.uniform(ceiling / 4, ceiling)


def parse_retry_after(value: str) -> float:
    """Seconds from a `Retry-After` header in either of its forms; 0 if it is neither."""
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time() if date else float(value))
    except (ValueError, OverflowError):
        return 0.0
