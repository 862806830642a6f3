"""Run one function over many items at once, and leave nothing running afterwards."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .arguments import check_limit
from .grace import cancel_once
from .unwrap import stray_cancellation_fails, unwrap_single

Item = TypeVar("Item")
Result = TypeVar("Result")


async def fan_out(
    fn: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, limit: int
) -> list[Result]:
    """Return `fn(item)` for each item, in input order, with at most `limit` calls at a time.

    The first failure cancels the other calls, waits for their cleanup, and is raised as it is.
    Failures that land together are raised as an `ExceptionGroup`. If the caller is cancelled, so is
    every call. Nothing is still running when this returns or raises.

    Cancelling a call does not undo it, so put a write in `run_to_end`. `items` is read lazily, and
    may be long. Raises `ValueError` if `limit` is below 1.
    """
    check_limit(limit, "limit")
    slots = anyio.Semaphore(int(min(limit, sys.maxsize)), fast_acquire=True)
    results: dict[int, Result] = {}
    started = 0

    async def run(index: int, item: Item) -> None:
        try:
            with stray_cancellation_fails(), cancel_once():
                results[index] = await fn(item)
        except Exception:
            # Cancel the group here. On asyncio it learns of the error a moment later, and the loop
            # below would start another item in that moment.
            group.cancel_scope.cancel()
            raise
        slots.release()

    await checkpoint_if_cancelled()
    with unwrap_single():
        async with anyio.create_task_group() as group:
            for item in items:
                # The slot comes first. Taken inside the task, it would bound the calls only,
                # and a million items would be a million waiting tasks.
                if started < limit:
                    slots.acquire_nowait()
                else:
                    await slots.acquire()
                if group.cancel_scope.cancel_called:
                    break
                group.start_soon(run, started, item)
                started += 1
    await checkpoint_if_cancelled()
    return [results[index] for index in range(started)]


async def fan_out_settled(
    fn: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, limit: int
) -> list[Result | Exception]:
    """Like `fan_out`, but a call's error takes its place in the list, and the others go on.

    The errors are not logged. Cancellation, and so an enclosing budget, still stops every call.
    """

    async def settle(item: Item) -> Result | Exception:
        try:
            with stray_cancellation_fails(), unwrap_single():
                return await fn(item)
        except Exception as error:
            return error

    return await fan_out(settle, items, limit=limit)
