"""Keep garbage from piling up, and give freed memory back to the system."""

import ctypes
import gc
import sys

import anyio

from ..concurrency.shares import Shares

_WORTH_A_SWEEP = 16 * 1024 * 1024


def tune_the_garbage_collector() -> None:
    gc.freeze()  # What start-up has built lasts for good, so collections need not walk it.
    # Young collections find little but live requests, so make them rarer. The smaller multipliers
    # keep full collections about as frequent as they are by default.
    gc.set_threshold(5000, 3, 3)


async def sweep_after_large_work(memory: Shares) -> None:
    """The collector counts objects and not bytes, and glibc keeps what is freed for reuse."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    seen = swept = swept_at_rest = 0
    while True:
        await anyio.sleep(1)
        is_at_rest, seen = memory.given_back == seen, memory.given_back
        # One in the middle of a load is too early for what has just ended, so another follows.
        if seen - swept > memory.size or (is_at_rest and seen - swept_at_rest > _WORTH_A_SWEEP):
            swept, swept_at_rest = seen, seen if is_at_rest else swept_at_rest
            gc.collect()
            if trim is not None:
                trim(0)
