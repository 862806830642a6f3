"""Stop code that was written for asyncio's cancellation, such as LangGraph's.

asyncio cancels a task once, so such code cleans up with ordinary awaits: it cancels the tasks
that it started, and waits for them. An anyio scope cancels every await until the scope is left.
That cancels the cleanup too, and the tasks run on with no owner.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio

from .deadlines import Inherited, stop_if_late

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


async def run_native(
    fn: Callable[[*Args], Awaitable[Result]], *args: *Args, grace: float = 1
) -> Result:
    """Return `fn(*args)`, run in an asyncio task of its own, outside the caller's scopes.

    When the caller is cancelled, that task gets one `Task.cancel()`, and another after every
    `grace` seconds that it takes to end. The caller waits for it. `time_left()` inside `fn` still
    sees the caller's deadline. Put `budget` and `call_timeout` around this call, not inside `fn`.

    On trio it simply awaits `fn`.
    """
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return await fn(*args)
    await stop_if_late()
    deadline = Inherited()

    async def run() -> Result:
        deadline.adopt()
        return await fn(*args)

    task = asyncio.create_task(run())  # noqa: TID251 (this function waits for it, however it ends)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        deadline.lift()  # Cleanup may need to make calls, which a spent deadline would refuse.
        while task.cancel():
            with anyio.move_on_after(grace, shield=True):
                await asyncio.wait([task])
        if not task.cancelled():
            task.result()  # An error in the cleanup is raised, as it would be in this task.
        raise
    return task.result()
