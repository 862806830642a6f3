"""One account of the memory that work in flight holds, so that the process stays within a limit.

Code that is about to keep something large calls `hold` with what that will cost, counting the
copies that parsing and sending make. The account travels in a context variable. With none open,
`hold` does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

import anyio

from .shares import Shares

SMALL = 32 * 1024
"""Anything below this is part of what each request costs, which their number limits."""

_account: ContextVar["Account | None"] = ContextVar("account", default=None)


class Account:
    """For one piece of work. Leaving its block gives back all that it holds.

    `may_refuse` is asked when there is no room. If the work must not be stopped half-way, it says
    no: the limit is then passed, and new work is refused until it is met again.
    """

    def __init__(self, memory: Shares, caller: str, may_refuse: Callable[[], bool]) -> None:
        self.memory, self.caller, self._may_refuse = memory, caller, may_refuse
        self._costs: dict[object, int] | None = {}
        self._asked = self._held = 0

    def __enter__(self) -> Self:
        self._token = _account.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _account.reset(self._token)
        self._costs, self._may_refuse = None, bool  # A job that was handed on may still see it.
        if self._held:
            self.memory.add(self.caller, -self._held)

    def hold(self, purpose: object, cost: int, *, may_refuse: bool | None = None) -> None:
        """Replace the cost for this purpose. Raises `Overloaded`."""
        if self._costs is None or cost < SMALL:
            return
        asked = self._asked + cost - self._costs.get(purpose, 0)
        # Never more than half, or something that its other limits allow could never be admitted.
        more = min(asked, self.memory.size // 2) - self._held
        is_short = more > 0 and not self.memory.has_room(self.caller, more)
        if is_short and (self._may_refuse() if may_refuse is None else may_refuse):
            self.memory.check(self.caller, more)
        self.memory.add(self.caller, more)
        self._costs[purpose], self._asked, self._held = cost, asked, self._held + more

    def release(self, purpose: object) -> None:
        if self._costs and (cost := self._costs.pop(purpose, 0)):
            self._asked -= cost
            kept = min(self._asked, self._held)
            self.memory.add(self.caller, kept - self._held)
            self._held = kept

    def part(self, *, may_refuse: bool) -> "Account":
        """For a piece of the work that keeps nothing large when it ends."""
        return Account(self.memory, self.caller, self._may_refuse if may_refuse else bool)


def current_account() -> Account | None:
    return _account.get()


def hold(cost: int, purpose: object = None, *, may_refuse: bool | None = None) -> None:
    """Count `cost` bytes until the request ends. Raises `Overloaded`, unless it is a write.

    It replaces the last cost for the same `purpose`. By default that is the current task: a loop
    that reads one page after another holds one, and a fan-out holds one for each of its tasks.
    """
    if cost >= SMALL and (account := _account.get()) is not None:
        purpose = anyio.get_current_task().id if purpose is None else purpose
        account.hold(purpose, cost, may_refuse=may_refuse)


def release(purpose: object) -> None:
    if (account := _account.get()) is not None:
        account.release(purpose)
