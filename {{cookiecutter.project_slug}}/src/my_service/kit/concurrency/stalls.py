"""Report a blocked event loop, with the stack that blocks it. No timeout fires during one."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable

import anyio

log = logging.getLogger(__name__)

_TICK = 0.1


async def watch_for_stalls(
    on_lag: Callable[[float], object] = lambda seconds: None, *, threshold: float = 0.3
) -> None:
    """Run until cancelled. `on_lag` is told how late each tick was, in seconds."""
    loop_thread = threading.get_ident()
    cancelled = threading.Event()
    due = time.monotonic() + _TICK

    def watch() -> None:  # Only another thread can see the stack while it is still blocked.
        reported = None
        while not cancelled.wait(_TICK):
            if due != reported and time.monotonic() - due > threshold:
                reported = due
                stack = "".join(traceback.format_stack(sys._current_frames()[loop_thread]))
                log.warning("the event loop is stalled", extra={"stack": stack})

    try:
        await anyio.to_thread.run_sync(threading.Thread(target=watch, daemon=True).start)
        while True:
            due = time.monotonic() + _TICK
            await anyio.sleep(_TICK)
            on_lag(max(0.0, time.monotonic() - due))
    finally:
        cancelled.set()
