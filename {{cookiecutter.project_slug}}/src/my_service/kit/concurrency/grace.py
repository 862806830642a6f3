"""Cancel once, then insist: the rule for every cancellation that the kit starts.

asyncio cancels a task once, so code that swallows the cancellation never stops. anyio cancels every
await, so `finally: await lock.release()` never releases. Inside `cancel_once`:

1. The task gets one cancellation, at its next await outside a shield.
2. It then has a grace, in which awaits work as usual.
3. After the grace it is cancelled again, and a quarter of a grace later, so is every await.

That last chance is for work that swallowed its first cancellation. Whatever it went on to start,
such as a query, needs its cleanup too.

The grace is an anyio shield. It goes up as the first cancellation is delivered, and a timer takes
it down again. On trio there is none: trio's libraries shield their own cleanup.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

import anyio
from anyio.lowlevel import EventLoopToken, checkpoint_if_cancelled, current_token

from .arguments import check_duration

DEFAULT_GRACE = 1.0
# A scope knows its cancellation by the message. A task group in the block cannot see past our
# shield, so it would take one with anyio's message for its own, and swallow it.
_OUR_MESSAGE = "cancelled, with a grace in which to clean up"
_LAST_CHANCE = 0.25  # Of a grace.
_AN_INSTANT = 1e-6  # Enough to put two deadlines in order.
_TIMERS_ERROR = 0.002  # uvloop counts in milliseconds, so a timer may fire before its time.

_seconds: ContextVar[float] = ContextVar("grace", default=DEFAULT_GRACE)
_innermost: ContextVar["cancel_once | None"] = ContextVar("cancel_once", default=None)
_open_graces: set["_Grace"] = set()  # It is nearly always empty, which spares most searches.


@contextmanager
def grace_of(seconds: float) -> Iterator[None]:
    """Set the grace of every `cancel_once` that is entered in the block, or in its tasks."""
    check_duration(seconds)
    before = _seconds.get()
    _seconds.set(seconds)
    try:
        yield
    finally:
        _seconds.set(before)


class _Grace:
    """One task's time to clean up. It shields every block that the cancellation has to leave."""

    def __init__(
        self, task: asyncio.Task[Any], blocks: list["cancel_once"], scopes_message: str, ends: float
    ) -> None:
        self.task: asyncio.Task[Any] | None = task
        self.blocks, self.scopes_message, self.ends = blocks, scopes_message, ends
        self.shielded_until = -math.inf
        self._last_chance = blocks[0]._seconds * _LAST_CHANCE
        self._timer: asyncio.TimerHandle | None = None
        for block in blocks:
            block._grace = self
        _open_graces.add(self)

    def raise_shields(self) -> None:
        """Until the grace ends, or after that until the last chance does."""
        loop = asyncio.get_running_loop()
        now = loop.time() + _TIMERS_ERROR
        self.shielded_until = self.ends if now < self.ends else self.ends + self._last_chance
        self.cancel_timer()
        if self.shielded_until <= now:
            self._lower_shields()
            return
        self._timer = loop.call_at(self.shielded_until, self._lower_shields)
        for block in self.blocks:
            block._shield.shield = True  # noqa: SCOPE1 (the timer is its bound)
            # For `time_left()` to see. The timer comes first, because a scope whose deadline has
            # passed could not be used again.
            block._shield.deadline = self.shielded_until + _AN_INSTANT

    def is_in_sight(self) -> bool:
        """Whether the running task is inside these blocks, with no other shield in between."""
        ours, nearest = self.shielded_until + _AN_INSTANT, anyio.current_effective_deadline()
        # If the nearest deadline is about to pass, moving ours ahead of it could end the grace.
        if nearest >= ours or nearest < anyio.current_time() + 5 * _TIMERS_ERROR:
            return nearest <= ours
        # An earlier deadline hides ours. Move ours ahead of it, and look whether that shows.
        for block in self.blocks:
            block._shield.deadline = nearest - _AN_INSTANT
        shows = anyio.current_effective_deadline() < nearest
        for block in self.blocks:
            block._shield.deadline = ours
        return shows

    @property
    def has_a_last_chance_left(self) -> bool:
        return self._timer is None and self.shielded_until < self.ends + self._last_chance

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        self.cancel_timer()
        _open_graces.remove(self)
        self.task = None  # Or it would be in a reference cycle, through its context.

    def _lower_shields(self) -> None:
        self._timer = None
        for block in self.blocks:
            block._shield.deadline, block._shield.shield = math.inf, False


class cancel_once:
    """Enter `scope`, and apply the rule to its cancellation and to that of any scope around it.

    Nested blocks share one grace. A plain anyio scope or task group that is opened inside the block
    keeps anyio's rule. So in a task group, each child and the body need a block of their own.
    """

    def __init__(self, scope: anyio.CancelScope | None = None) -> None:
        self._scope = scope
        self._task: _WatchedTask | None = None  # Only while the block is open, and not on trio.
        self._grace: _Grace | None = None

    @property
    def was_cancelled(self) -> bool:
        """Whether the block has had its one cancellation. On trio it is always false."""
        return self._grace is not None

    @property
    def _is_shielded(self) -> bool:
        return self._scope is not None and self._scope.shield

    def __enter__(self) -> Self:
        self._before = outer = _innermost.get()
        _innermost.set(self)
        if self._scope is not None:
            self._scope.__enter__()
        task = self._task = _WatchedTask.current()
        self._loop: EventLoopToken = task.loop if task else current_token()
        # A thread has its caller's context, and may run an event loop of its own.
        is_ours = outer is not None and outer._loop.native_token is self._loop.native_token
        self._outer: cancel_once | None = outer if is_ours else None
        if task is not None:
            self._shield = anyio.CancelScope().__enter__()
            self._seconds = _seconds.get()
            task.blocks.append(self)
            # A block that cleanup opens gets what is left of the grace, and not a new one.
            grace = _nearest_grace(self._outer)
            self._is_cleanup = grace is not None
            self._latest_end = grace.ends if grace and not self._is_shielded else math.inf
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        _innermost.set(self._before)
        if (task := self._task) is not None:
            self._task = None
            task.leave(self)
            self._leave_the_shield(error)
        try:
            return None if self._scope is None else self._scope.__exit__(kind, error, traceback)
        finally:
            if task is not None and task.blocks:
                self._share_the_grace(task, error)
            elif task is not None:
                self._give_the_parent_time()

    def _leave_the_shield(self, error: BaseException | None) -> None:
        self._shield.__exit__(None, None, None)
        if (grace := self._grace) is None:
            return
        self._shield.cancel()  # For `check_cancelled` in a thread that the block has left behind.
        grace.blocks.remove(self)
        if not grace.blocks:
            grace.close()
            # Whichever `CancelledError` it is by now: grpc.aio raises a new one of its own.
            if isinstance(error, asyncio.CancelledError):
                error.args = (grace.scopes_message,)

    def _share_the_grace(self, task: "_WatchedTask", error: BaseException | None) -> None:
        """If an outer scope was cancelled during this block's grace, its cleanup gets the rest."""
        if (
            self._grace is None
            or self._is_shielded
            or not isinstance(error, asyncio.CancelledError)
        ):
            return
        message, ends = self._grace.scopes_message, self._grace.ends
        if task.is_in_a_cancelled_scope() and task.begin_grace(message, ends):
            error.args = (_OUR_MESSAGE,)

    def _give_the_parent_time(self) -> None:
        """A cancelled parent task waits for this one, which a shield may have kept for long."""
        if self._is_cleanup or (parents := _nearest_grace(self._outer)) is None:
            return
        ends = self._grace.ends if self._grace else anyio.current_time() + self._seconds
        if ends > parents.ends or parents.has_a_last_chance_left:
            parents.ends = max(ends, parents.ends)
            parents.raise_shields()


class _WatchedTask:
    """Stands in for one task's `cancel` method, while the task is inside any `cancel_once`.

    anyio cancels again on the loop's very next turn, so the shield must go up at the first call.
    Nothing else reports that moment, and looking for it on every turn would spin for as long as the
    task stayed in a shield of its own.
    """

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self.task, self._cancel, self.loop = task, task.cancel, current_token()
        self.is_in_a_cancelled_scope = anyio.get_current_task().has_pending_cancellation
        self.blocks: list[cancel_once] = []
        task.cancel = self  # type: ignore[method-assign]

    @classmethod
    def current(cls) -> "_WatchedTask | None":
        """None on trio."""
        if (task := _asyncio_task()) is None:
            return None
        return task.cancel if isinstance(task.cancel, cls) else cls(task)

    def leave(self, block: cancel_once) -> None:
        self.blocks.remove(block)
        if not self.blocks:
            del self.task.cancel

    def __call__(self, msg: Any = None) -> bool:
        if self.blocks and self._is_from_a_scope(msg):
            ends = self.task.get_loop().time() + self.blocks[-1]._seconds
            if self._give_a_last_chance() or self.begin_grace(msg, ends):
                msg = _OUR_MESSAGE
        return self._cancel(msg)

    def _is_from_a_scope(self, message: object) -> bool:
        """And not from `asyncio.timeout`, or from code that cancels a task of its own."""
        if message is None:
            return False
        # The scope may have reached a parent task just now, whose shield already hides it from us.
        parents = _nearest_grace(self.blocks[0]._outer)
        if parents is not None and parents.scopes_message == message:
            return True
        return self.is_in_a_cancelled_scope()

    def _give_a_last_chance(self) -> bool:
        graces = {each._grace for each in self.blocks if each._grace}
        ended = [grace for grace in graces if grace.has_a_last_chance_left]
        for grace in ended:
            grace.raise_shields()
        return bool(ended)

    def begin_grace(self, scopes_message: str, ends: float) -> bool:
        """For the blocks that are inside the cancelled scope. Returns whether there are any."""
        blocks = [block for block in self.blocks if block._grace is None]
        for index, block in enumerate(blocks):
            block._shield.shield = True  # noqa: SCOPE1 (the grace is its bound)
            if not self.is_in_a_cancelled_scope():
                ends = min(ends, block._latest_end)
                _Grace(self.task, blocks[index:], scopes_message, ends).raise_shields()
                return True
            block._shield.shield = False  # The cancelled scope is inside this block.
        return False


def _asyncio_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _nearest_grace(block: cancel_once | None) -> _Grace | None:
    """It looks past closed blocks, because a task may outlive the one that it was started in."""
    while _open_graces and block is not None:
        if block._grace is not None and block._task is not None:
            return block._grace
        block = None if block._is_shielded else block._outer
    return None


def is_cleaning_up() -> bool:
    """Whether this work has been cancelled, although its awaits may still work."""
    grace = _nearest_grace(_innermost.get())
    return grace is not None and grace.is_in_sight()


def may_be_cancelled() -> bool:
    """If this is false, `stop_if_cancelled` would do nothing. It is for use on every item."""
    watched = (task := _asyncio_task()) and task.cancel
    if not isinstance(watched, _WatchedTask):
        return True
    return watched.is_in_a_cancelled_scope() or _nearest_grace(_innermost.get()) is not None


async def stop_if_cancelled() -> None:
    """Raise the cancellation, during the grace too. For what cleanup must not start or send."""
    await checkpoint_if_cancelled()
    if (grace := _nearest_grace(_innermost.get())) is not None and grace.is_in_sight():
        if grace.task is asyncio.current_task():
            raise asyncio.CancelledError(_OUR_MESSAGE)
        await anyio.sleep_forever()  # The grace is a parent's, whose task group will cancel us.


def time_left_in_a_thread() -> float:
    """A thread has no cancel scopes, but its context knows the blocks that it was started in."""

    def on_the_loop(block: cancel_once | None) -> float:
        due = math.inf
        while block is not None:
            if block.was_cancelled or (block._scope is not None and block._scope.cancel_called):
                return 0.0
            due = min(due, math.inf if block._scope is None else block._scope.deadline)
            block = None if block._is_shielded else block._outer
        return max(0.0, due - anyio.current_time())

    if (block := _innermost.get()) is None:
        return math.inf
    try:
        return anyio.from_thread.run_sync(on_the_loop, block, token=block._loop)
    except anyio.RunFinishedError:
        return 0.0
