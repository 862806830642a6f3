"""A job that runs again and again, and that one bad round cannot end or hold up."""

import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext

import anyio

from .deadlines import call_timeout
from .drain import Drain
from .threads import BoundedThreads
from .unwrap import stray_cancellation_fails, unwrap_single

log = logging.getLogger(__name__)

_AS_LONG_AS_A_REQUEST = 120


async def every(
    seconds: float,
    fn: Callable[[], object],
    *,
    timeout: float | None = None,
    drain: Drain | None = None,
) -> None:
    """Await `fn()` now, and then every `seconds`, until this is cancelled.

    A round is cancelled after `timeout`, which defaults to 120 s. Rounds never overlap: if one
    takes longer than `seconds`, the next starts when it ends, and none is made up for. A round
    that fails or times out is logged, and the next one runs as usual. A plain `def` runs in a
    thread.

    With a `drain`, shutdown waits for the round that is running, and no other starts.
    """
    if not seconds > 0:
        raise ValueError(f"the period must be more than 0 seconds, not {seconds}")
    name = getattr(fn, "__qualname__", "a periodic job")
    thread = BoundedThreads(1)
    while not (drain and drain.draining):
        next_round = anyio.current_time() + seconds
        try:
            with (
                drain.hold() if drain else nullcontext(),
                call_timeout(_AS_LONG_AS_A_REQUEST if timeout is None else timeout, name),
                stray_cancellation_fails(),
                unwrap_single(),
            ):
                result = fn() if inspect.iscoroutinefunction(fn) else await thread.run(fn)
                if inspect.isawaitable(result):  # Also that of `lambda: job(resources)`.
                    await result
        except Exception as error:
            log.warning("a round of %s failed", name, exc_info=error)
        await anyio.sleep_until(next_round)
    await anyio.sleep_forever()
