"""Run a task beside a block, for exactly as long as the block lasts."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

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
        with scope:
            await task()

    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(run)
            try:
                yield
            finally:
                scope.cancel()
