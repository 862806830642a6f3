"""A job that runs again and again, and that one bad round cannot end or hold up."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

import anyio

from .deadlines import call_timeout
from .drain import Drain
from .unwrap import stray_cancellation_fails, unwrap_single

log = logging.getLogger(__name__)


async def every(
    seconds: float,
    fn: Callable[[], Awaitable[object]],
    *,
    timeout: float | None = None,
    drain: Drain | None = None,
) -> None:
    """Await `fn()` now, and then every `seconds`, until this is cancelled.

    A round is cancelled after `timeout`, which defaults to `seconds`. Rounds never overlap: if one
    takes longer than `seconds`, the next starts when it ends, and none is made up for. A round
    that fails or times out is logged, and the next one runs as usual.

    With a `drain`, shutdown waits for the round that is running, and no other starts.
    """
    if not seconds > 0:
        raise ValueError(f"the period must be more than 0 seconds, not {seconds}")
    name = getattr(fn, "__qualname__", "a periodic job")
    while not (drain and drain.draining):
        next_round = anyio.current_time() + seconds
        try:
            with (
                drain.hold() if drain else nullcontext(),
                call_timeout(seconds if timeout is None else timeout, name),
                stray_cancellation_fails(),
                unwrap_single(),
            ):
                await fn()
        except Exception as error:
            log.warning("a round of %s failed", name, exc_info=error)
        await anyio.sleep_until(next_round)
    await anyio.sleep_forever()
