"""Give asyncio code its time to clean up, inside a plain anyio scope or task group.

The kit's own budgets, timeouts and fan-outs do that already: see `grace.py`.
"""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TypeVar, TypeVarTuple

from .deadlines import passing_deadline_on, stop_if_late
from .grace import cancel_once, grace_of

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


async def run_native(
    fn: Callable[[*Args], Awaitable[Result]], *args: *Args, grace: float | None = None
) -> Result:
    """Return `fn(*args)`. If any scope around it is cancelled, `fn` is cancelled once.

    It then has `grace` seconds, by default the service's, before it is cancelled again: see
    `grace.py`. In an anyio task group, write `group.start_soon(run_native, fn)`.

    `time_left()` also sees the caller's deadline in the asyncio tasks that `fn` starts.
    """
    await stop_if_late()
    with (
        nullcontext() if grace is None else grace_of(grace),
        cancel_once() as block,
        passing_deadline_on(block),
    ):
        return await fn(*args)
