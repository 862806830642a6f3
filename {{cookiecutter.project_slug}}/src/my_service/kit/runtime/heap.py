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
    swept = seen = 0
    while True:
        await anyio.sleep(1)
        is_over, seen = memory.given_back == seen, memory.given_back
        if seen - swept > (_WORTH_A_SWEEP if is_over else memory.size):
            swept = seen
            gc.collect()
            if trim is not None:
                trim(0)
