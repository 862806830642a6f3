"""One account of the memory that work in flight holds, so that the process stays within a limit.

Code that is about to keep something large calls `hold` with what that will cost, counting the
copies that parsing and sending make. The account travels in a context variable. With none open,
`hold` does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

import anyio

from .deadlines import paused_call_timeouts
from .drain import Overloaded
from .shares import Shares

SMALL = 32 * 1024
"""Anything below this is part of what each request costs, which their number limits."""
_POLL = 0.05
_TURN = 0.25  # The least time that overdrawn work may be idle before the next goes on too.

_account: ContextVar["Account | None"] = ContextVar("account", default=None)


@dataclass
class Memory(Shares):
    overdrawn: list["Account"] = field(default_factory=list)
    """The work that has gone on without room. It is the last one's turn."""
    last_overdrawn: float = 0


class Account:
    """For one piece of work. Leaving its block gives back all that it holds.

    `may_refuse` is asked when there is no room. Work that must not be stopped half-way says no.
    """

    def __init__(self, memory: Memory, caller: str, may_refuse: Callable[[], bool]) -> None:
        self.memory, self.caller, self._may_refuse = memory, caller, may_refuse
        self._costs: dict[object, int] | None = {}
        self._asked = self._held = 0
        self._part_of: tuple[Account, ...] = ()
        self._overdrafts: dict[object, int] = {}

    def __enter__(self) -> Self:
        self._token = _account.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _account.reset(self._token)
        self._costs, self._may_refuse = None, bool  # A job that was handed on may still see it.
        if self._held:
            self.memory.add(self.caller, -self._held)
        if self in self.memory.overdrawn:
            self.memory.overdrawn.remove(self)

    def hold(self, purpose: object, cost: int, *, may_refuse: bool | None = None) -> None:
        """Replace the cost for this purpose. Raises `Overloaded`."""
        if self._costs is None or cost < SMALL:
            return
        asked = self._asked + cost - self._costs.get(purpose, 0)
        # Never more than half, or something that its other limits allow could never be admitted.
        more = min(asked, self.memory.size // 2) - self._held
        is_short = more > 0 and not self.memory.has_room(self.caller, more, growing=self._held)
        if is_short and (self._may_refuse() if may_refuse is None else may_refuse):
            self.memory.check(self.caller, more, growing=self._held)
        self.memory.add(self.caller, more)
        self._costs[purpose], self._asked, self._held = cost, asked, self._held + more
        self._overdrafts.pop(purpose, None)

    async def wait_to_hold(self, purpose: object, cost: int, *, is_a_write: bool) -> None:
        while True:
            try:
                return self.hold(purpose, cost, may_refuse=True)
            except Overloaded:
                if not is_a_write and self._may_refuse():
                    raise
            if self._overdraw(purpose, cost):
                return
            with paused_call_timeouts():
                await anyio.sleep(_POLL)

    def _overdraw(self, purpose: object, cost: int) -> bool:
        """Those who wait may hold all that there is, so one at a time goes on without room.

        What it takes is not counted, or one caller's work would use up the others' shares.
        """
        if self not in self.memory.overdrawn:
            if not self._is_next():
                return False
            self.memory.overdrawn.append(self)
        if cost > self._overdrafts.get(purpose, 0):
            self.memory.last_overdrawn = anyio.current_time()
        self._overdrafts[purpose] = cost
        return True

    def _is_next(self) -> bool:
        """The last one may live for hours, so its turn also ends once it has stopped growing.

        That takes four times as long for each quarter of the limit that is overdrawn.
        """
        memory = self.memory
        if not memory.overdrawn or memory.overdrawn[-1] in self._part_of:
            return True
        quarters = 4 * sum(sum(a._overdrafts.values()) for a in memory.overdrawn) / memory.size
        return bool(anyio.current_time() - memory.last_overdrawn > _TURN * 4 ** min(quarters, 5))

    def release(self, purpose: object) -> None:
        self._overdrafts.pop(purpose, None)
        if self._costs and (cost := self._costs.pop(purpose, 0)):
            self._asked -= cost
            kept = min(self._asked, self._held)
            self.memory.add(self.caller, kept - self._held)
            self._held = kept

    def part(self, *, may_refuse: bool) -> "Account":
        """For a piece of the work that keeps nothing large when it ends."""
        part = Account(self.memory, self.caller, self._may_refuse if may_refuse else bool)
        part._part_of = (*self._part_of, self)
        return part


def current_account() -> Account | None:
    return _account.get()


def hold(cost: int, purpose: object = None, *, may_refuse: bool | None = None) -> None:
    """Count `cost` bytes until the request ends. Raises `Overloaded`.

    A write is not refused: it passes the limit, and new work is refused until there is room.

    It replaces the last cost for the same `purpose`. By default that is the current task: a loop
    that reads one page after another holds one, and a fan-out holds one for each of its tasks.
    """
    if cost >= SMALL and (account := _account.get()) is not None:
        purpose = anyio.get_current_task().id if purpose is None else purpose
        account.hold(purpose, cost, may_refuse=may_refuse)


async def wait_to_hold(cost: int, purpose: object = None, *, is_a_write: bool = False) -> None:
    """Like `hold`, for something that is still arriving. A write waits for room.

    Call timeouts stand still meanwhile, and budgets do not.
    """
    if cost >= SMALL and (account := _account.get()) is not None:
        purpose = anyio.get_current_task().id if purpose is None else purpose
        await account.wait_to_hold(purpose, cost, is_a_write=is_a_write)


def release(purpose: object) -> None:
    if (account := _account.get()) is not None:
        account.release(purpose)
