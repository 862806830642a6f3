"""Two kinds of deadline: a timeout on one call, and a budget on the whole job.

`anyio.fail_after` raises the same `TimeoutError` for both, so a retry loop written for the
inner one also eats the outer one. Here each has its own type and says which deadline it was.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from types import TracebackType
from typing import Self

import anyio

from .arguments import check_duration
from .grace import cancel_once, time_left_in_a_thread

log = logging.getLogger(__name__)


class BudgetExceeded(Exception):
    """The whole job ran out of time. Not a `TimeoutError`: retrying cannot help."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(name, seconds)
        self.name, self.seconds = name, seconds

    def __str__(self) -> str:
        return f"{self.name} used up its budget of {self.seconds:g} s"


class CallTimeout(TimeoutError):
    """One call took too long. The job may still have time for something else."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(f"{name} timed out after {seconds:g} s")
        self.name, self.seconds = name, seconds


_enclosing: ContextVar[tuple["Deadline", ...]] = ContextVar("deadlines", default=())


class Deadline:
    """A cancel scope that raises its own error when, and only when, its own time is up."""

    def __init__(
        self, seconds: float, name: str, error: type[BudgetExceeded | CallTimeout]
    ) -> None:
        check_duration(seconds)
        self._seconds, self._name, self._error = seconds, name, error
        self._due: float | None = None
        self._pauses = 0
        self._banked = 0.0
        self._open = False

    def __enter__(self) -> Self:
        due = anyio.current_time() + self._seconds if self._due is None else self._due
        self._scope = anyio.CancelScope(deadline=due)
        self._block = cancel_once(self._scope).__enter__()
        self._open = True
        self._outer = _enclosing.get()
        _enclosing.set((*self._outer, self))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _enclosing.set(self._outer)
        self._open = False
        if error is not None:
            # When two deadlines are due together, asyncio may fire the inner one first. Cancel the
            # outer one now, so that the caller sees the spent budget and does not retry.
            for outer in self._outer:
                if outer._scope.deadline <= anyio.current_time():
                    outer._scope.cancel()
        self._block.__exit__(kind, error, traceback)
        if self._scope.cancelled_caught:
            raise self._error(self._name, self._seconds) from error

    @property
    def expired(self) -> bool:
        """After the block: whether it was this deadline that ended it."""
        return self._scope.cancelled_caught

    @property
    def due(self) -> float:
        """When its time is up, on the event loop's clock."""
        return self._scope.deadline

    def restart(self) -> None:
        """Start the clock again, which makes this an idle timeout. It may run 2% long."""
        due = anyio.current_time() + self._seconds
        # Moving a deadline makes a new timer. With 2% to spare, most calls need not move it.
        if self._scope.deadline < due:
            self._scope.deadline = due + self._seconds * 0.02

    def _copy(self) -> "Deadline":
        copy = Deadline(self._seconds, self._name, self._error)
        copy._due = self._scope.deadline
        return copy

    def _pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._banked = self._scope.deadline - anyio.current_time()
            self._scope.deadline = math.inf

    def _resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            self._scope.deadline = anyio.current_time() + self._banked


def budget(seconds: float, name: str) -> Deadline:
    """Bound a whole job: `with budget(30, "the import"):`.

    After `seconds` the block is cancelled at its next `await`. Its cleanup may go on awaiting for a
    grace of one second: see `grace.py`. The `with` then raises `BudgetExceeded`, whose message uses
    `name`. Code that never awaits, and a thread that never checks, are not stopped.

    Budgets and timeouts nest: the earliest deadline wins, and only its own `with` raises. So an
    inner budget can shorten an outer one, but never extend it. One that is longer than the whole of
    an outer one logs a warning, once.

    Never `yield` inside it, except in a context manager. Raises `ValueError` at once for NaN.
    """
    for outer in _enclosing.get():
        is_shorter = outer._error is BudgetExceeded and outer._seconds < seconds < math.inf
        if is_shorter and outer._open and time_left() < seconds:  # A shield may keep it off.
            _warn_once(name, seconds, outer._name, outer._seconds)
            break
    return Deadline(seconds, name, BudgetExceeded)


@lru_cache(maxsize=256)
def _warn_once(name: str, seconds: float, outer_name: str, outer_seconds: float) -> None:
    log.warning(
        "the budget of %g s for %s has no effect, because %s has only %g s. For a request, raise"
        " that with route_rules(budget=...)",
        *(seconds, name, outer_name, outer_seconds),
    )


def call_timeout(seconds: float, name: str) -> Deadline:
    """Bound one call: `with call_timeout(5, "the cache"):`.

    It works like `budget`, but raises `CallTimeout`, which is a `TimeoutError`. Catch that to try
    something else. If an enclosing budget runs out first, or at the same moment, you get its
    `BudgetExceeded` instead, so a retry loop cannot outlive the job.

    Its clock stops while `emit` waits for a slow client in an `EventStream`, because that wait is
    not the callee's fault. A budget's clock never stops.
    """
    return Deadline(seconds, name, CallTimeout)


_countdowns: ContextVar[tuple["Countdown", ...]] = ContextVar("countdowns", default=())


class Countdown:
    """One call timeout for work that is done in several steps, with no scope open between them."""

    def __init__(self, seconds: float, name: str) -> None:
        check_duration(seconds)
        self.seconds, self._name = seconds, name
        self.due = anyio.current_time() + seconds
        self._pauses, self._banked, self._running = 0, 0.0, True

    def remainder(self) -> Deadline:
        """A `call_timeout` for the next step."""
        deadline = Deadline(self.seconds, self._name, CallTimeout)
        deadline._due = anyio.current_time() + self._banked if self._pauses else self.due
        return deadline

    def follow_pauses(self) -> None:
        """Until `stop`, pause between the steps whenever this task's call timeouts do."""
        _countdowns.set((self, *(each for each in _countdowns.get() if each._running)))

    def stop(self) -> None:
        self._running = False

    def _pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._banked, self.due = self.due - anyio.current_time(), math.inf

    def _resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            self.due = anyio.current_time() + self._banked


def nearest_deadline() -> AbstractContextManager[object]:
    """A copy of the enclosing `budget` or `call_timeout` that ends first, to enter in a shield."""
    still_open = [each for each in _enclosing.get() if each._open]
    if not still_open:
        return nullcontext()
    return min(still_open, key=lambda each: each._scope.deadline)._copy()


_passed_on: ContextVar[Callable[[], float] | None] = ContextVar("passed_on", default=None)


@contextmanager
def passing_deadline_on(block: cancel_once | None) -> Iterator[None]:
    """Keep `time_left()` true in asyncio's own tasks, which are outside every cancel scope.

    That lasts until `block` is cancelled or left. With None, the tasks get no deadline.
    """
    due, host, before = anyio.current_time() + time_left(), _task_id(), _passed_on.get()

    def deadline() -> float:
        # The cleanup of those tasks may need to make calls, which a spent deadline would refuse.
        return math.inf if block is None or block.was_cancelled or _task_id() == host else due

    _passed_on.set(None if block is None else deadline)
    try:
        yield
    finally:
        block = None  # So that `deadline` no longer binds a task that outlives the block.
        _passed_on.set(before)


def _task_id() -> int:
    return anyio.get_current_task().id


def time_left() -> float:
    """Seconds until the nearest enclosing deadline, including those of plain anyio scopes.

    It is `inf` if there is none. Once the task is cancelled, it is what is left of the grace.
    Inside a shield, only deadlines within the shield count. It cannot see `asyncio.timeout`.

    In a thread, such as a `def` route's, it sees only the kit's deadlines, and is 0 once the work
    is cancelled.
    """
    try:
        due = anyio.current_effective_deadline()
    except anyio.NoEventLoopError:
        return time_left_in_a_thread()
    if passed_on := _passed_on.get():
        due = min(due, passed_on())
    return max(0.0, due - anyio.current_time())


async def stop_if_late() -> None:
    """Raise the cancellation now if a deadline has passed. Cleanup, in its grace, may go on.

    An ordinary checkpoint is not enough. After something has blocked the loop, asyncio lets a task
    pass one more checkpoint before it runs the overdue timer, and a call could start in that gap.
    """
    while time_left() == 0:  # noqa: ASYNC110 (ends at the loop's next timer pass)
        await anyio.sleep(0.001)


@contextmanager
def paused_call_timeouts() -> Iterator[None]:
    """Stop the clock of enclosing call timeouts, for a wait that is not the callee's fault.

    Budgets keep running.
    """
    timeouts: list[Deadline | Countdown] = [*_countdowns.get()]
    timeouts += [each for each in _enclosing.get() if each._error is CallTimeout]
    for timeout in timeouts:
        timeout._pause()
    try:
        yield
    finally:
        for timeout in timeouts:
            timeout._resume()
