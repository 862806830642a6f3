"""Give the caller of a task group the error itself, when there is only one."""

import asyncio
import math
from types import TracebackType

import anyio


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside any nesting of groups, in order, without cancellations.

    Only trio puts cancellations in groups, so leaving them out makes the backends agree.
    """
    if isinstance(error, BaseExceptionGroup):
        return [leaf for child in error.exceptions for leaf in leaves(child)]
    return [] if _is_cancellation(error) else [error]


def _is_cancellation(error: BaseException) -> bool:
    try:
        return isinstance(error, anyio.get_cancelled_exc_class())
    # `unwrap_single` may be around `anyio.run()`, where there is no loop to ask.
    except anyio.NoEventLoopError:
        return False


class unwrap_single:
    """Raise a group's lone error as the same object. Several errors stay a group.

    `KeyboardInterrupt` and `SystemExit` always come out bare, with the group as their context.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        group: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not isinstance(group, BaseExceptionGroup):
            return
        errors = leaves(group)
        if len(errors) == 1:
            error = errors[0]
        elif exits := [each for each in errors if isinstance(each, KeyboardInterrupt | SystemExit)]:
            raise exits[0]
        elif errors and (rest := group.split(_is_cancellation)[1]):
            error = rest
        else:
            return
        # Not `raise error from group`: that overwrites the cause that explains the error.
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context


class stray_cancellation_fails:
    """Raise `RuntimeError` for a `CancelledError` that nobody aimed at this task.

    `task.cancel(); await task` raises one in the awaiter. A task group takes it for a real
    cancellation and ends quietly, as if the work had succeeded.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if task and not task.cancelling() and anyio.current_effective_deadline() > -math.inf:
                raise RuntimeError("awaited something that had been cancelled") from error
