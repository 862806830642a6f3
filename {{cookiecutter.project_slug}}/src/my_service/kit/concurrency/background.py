"""Run a task beside a block, for exactly as long as the block lasts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from .grace import cancel_once
from .unwrap import unwrap_single


@asynccontextmanager
async def in_background(task: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Leaving the block, in any way, cancels `task()` and waits for it. Nothing else does.

    If the task raises, the block is cancelled and the error is raised from it.
    """
    # A child that an outer scope cancels makes its group cancel the block as well, from inside
    # any shield that the block's cleanup relies on. So only the block's end may cancel this one.
    scope = anyio.CancelScope(shield=True)  # noqa: SCOPE1 (the block is its bound)

    async def run() -> None:
        with cancel_once(scope):
            await task()

    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(run)
            try:
                yield
            finally:
                scope.cancel()


@asynccontextmanager
async def in_background_after(
    seconds: float, task: Callable[[], Awaitable[object]]
) -> AsyncIterator[None]:
    """Start `task()` only if the block lasts this long. Leaving cancels it and waits for it.

    Few blocks last that long, so on asyncio only a timer is set, which costs far less than a task.
    """
    scope, started = anyio.CancelScope(), list[asyncio.Task[None]]()

    async def run(delay: float) -> None:
        with scope:
            await anyio.sleep(delay)
            await task()

    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        async with in_background(lambda: run(seconds)):
            yield
        return
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, lambda: started.append(loop.create_task(run(0))))
    try:
        yield
    finally:
        timer.cancel()
        if started:
            scope.cancel()
            with anyio.CancelScope(shield=True):  # noqa: SCOPE1 (the task has been cancelled)
                await started.pop()
