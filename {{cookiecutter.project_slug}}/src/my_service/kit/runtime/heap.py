"""Keep garbage from piling up, and give freed memory back to the system."""

import ctypes
import gc
import sys

import anyio

from ..concurrency.shares import Shares

_WORTH_A_SWEEP = 16 * 1024 * 1024
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_the_heap() -> None:
    gc.freeze()  # What start-up has built lasts for good, so collections need not walk it.
    # Young collections find little but live requests, so wait for more objects than a hundred
    # requests have. The smaller multipliers keep the older collections from becoming rare too.
    gc.set_threshold(50_000, 1, 1)
    # Have glibc keep freed blocks of up to 8 MB. By default it returns each large body's memory to
    # the system, and the next body pays for new pages.
    if (set_option := getattr(_LIBC, "mallopt", None)) is not None:
        set_option(_M_MMAP_THRESHOLD, _WORTH_A_SWEEP // 2)
        set_option(_M_TRIM_THRESHOLD, _WORTH_A_SWEEP)


async def sweep_after_large_work(memory: Shares) -> None:
    """The collector counts objects and not bytes, and glibc keeps what is freed for reuse."""
    trim = getattr(_LIBC, "malloc_trim", None)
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
