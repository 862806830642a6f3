"""Let a side effect finish, although the work around it is being cancelled.

A bare shield would do that too, but it also holds off the request's budget and the shutdown.
This one gives way to both, so the work stays bounded.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio

from .deadlines import nearest_deadline, passing_deadline_on, stop_if_late
from .drain import shield_until_shutdown
from .grace import stop_if_cancelled
from .unwrap import stray_cancellation_fails, unwrap_single

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


async def run_to_end(fn: Callable[[*Args], Awaitable[Result]], *args: *Args) -> Result:
    """Return `fn(*args)`. Once it has started, cancelling the caller does not stop it.

    If the caller is already cancelled, `fn` does not start. If it is cancelled later, it waits
    for `fn` and is then cancelled as usual, without seeing the result. So put the effect and its
    record in `fn` together.

    An enclosing `budget` or `call_timeout` still stops `fn`, and raises its usual error. So does
    `Drain.cancel()`, with `ShuttingDown`. Plain anyio and asyncio timeouts do not.
    """
    results: list[Result] = []

    async def run() -> None:
        with (
            shield_until_shutdown(),
            passing_deadline_on(None),
            nearest_deadline(),
            stray_cancellation_fails(),
        ):
            results.append(await fn(*args))

    await stop_if_late()
    await stop_if_cancelled()
    # asyncio's own `Task.cancel()` goes through a shield. A task group turns it into an ordinary
    # scope cancellation for its child, which the shield does hold off.
    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    return results[0]
