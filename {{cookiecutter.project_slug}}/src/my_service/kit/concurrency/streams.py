"""A producer in its own task, in place of an async generator.

A generator that yields inside a timeout or task group leaves that scope open around its
consumer's code. A producer that calls `emit` keeps its scopes in its own task.
"""

import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextlib import AbstractContextManager as Around
from typing import Generic, Self, TypeVar

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .arguments import check_limit
from .grace import cancel_once, may_be_cancelled, stop_if_cancelled
from .unwrap import stray_cancellation_fails, unwrap_single

T = TypeVar("T")
Emit = Callable[[T], Awaitable[None]]
Producer = Callable[[Emit[T]], Awaitable[object]]

log = logging.getLogger(__name__)

# `emit` gives other tasks a turn once an item has waited this long, or this many are waiting. A
# task switch for each item would cost more than a small item does.
_LONGEST_TURN, _ITEMS_PER_TURN = 0.002, 256


class Change:
    """Wakes whoever is waiting, to look again. It costs nothing while nobody is."""

    _event: anyio.Event | None = None

    def wait(self) -> Awaitable[None]:
        self._event = self._event or anyio.Event()
        return self._event.wait()

    def announce(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class Stream(Generic[T]):
    """The consumer's end. Buffered items come first, then the end or the producer's error."""

    def __init__(self, buffer: int, while_full: Callable[[], Around[object]]) -> None:
        self.result: object = None
        """What the producer returned, once it has."""
        self._buffer, self._while_full = buffer, while_full
        self._items: deque[T] = deque()
        self._turn_ends = 0.0
        self._ended = False
        self._error: Exception | None = None
        self._changed = Change()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not await self._wait_for_item():
            raise StopAsyncIteration
        return self._items.popleft()

    async def take_all(self) -> list[T]:
        """Wait for an item, and return all that are waiting. An empty list is the end."""
        await self._wait_for_item()
        items = list(self._items)
        self._items.clear()
        return items

    async def _wait_for_item(self) -> bool:
        if self._items or self._ended:
            await checkpoint_if_cancelled()
        while not (self._items or self._ended):
            await self._changed.wait()
        if not self._items and self._error is not None:
            error, self._error = self._error, None
            raise error
        self._changed.announce()  # The caller is about to make room.
        return bool(self._items)

    async def _emit(self, item: T) -> None:
        waiting = len(self._items)
        if waiting and (waiting % _ITEMS_PER_TURN == 0 or time.monotonic() > self._turn_ends):
            await checkpoint()
            self._turn_ends = time.monotonic() + _LONGEST_TURN
        if may_be_cancelled():
            await stop_if_cancelled()
        while len(self._items) >= self._buffer:
            with self._while_full():
                await self._changed.wait()
        if not self._items:
            self._turn_ends = time.monotonic() + _LONGEST_TURN
        self._items.append(item)
        self._changed.announce()

    async def _run(self, produce: Producer[T]) -> None:
        try:
            with stray_cancellation_fails(), cancel_once(), unwrap_single():
                self.result = await produce(self._emit)
        except Exception as error:
            # Keep the error for the consumer. Raising it in this task would cancel the consumer,
            # which would lose the items that are still buffered.
            self._error = error
        self._ended = True
        self._changed.announce()


def open_stream(
    produce: Producer[T], *, buffer: int, while_full: Callable[[], Around[object]] = nullcontext
) -> AbstractAsyncContextManager[Stream[T]]:
    """Run `produce(emit)` in a task of its own, and yield a stream of what it emits.

    Read it with `async for`. If the producer fails, you get the items that it had emitted, and then
    its error. If it returns, the stream ends, and `result` holds its return value. Leaving the
    block early cancels the producer and waits for it, without an error.

    While `buffer` items are unread, `emit` waits, inside `while_full()`. The producer's own child
    tasks may call `emit` too. Once the producer is cancelled, `emit` raises the cancellation,
    during its cleanup too.
    """
    check_limit(buffer, "buffer")
    return _open(Stream(buffer, while_full), produce)


@asynccontextmanager
async def _open(stream: Stream[T], produce: Producer[T]) -> AsyncIterator[Stream[T]]:
    try:
        with unwrap_single():
            async with anyio.create_task_group() as group:
                group.start_soon(stream._run, produce)
                with cancel_once():
                    yield stream
                if not stream._ended:
                    group.cancel_scope.cancel()
    finally:
        if stream._error is not None:
            log.warning("a producer failed after its consumer had left: %r", stream._error)
