"""Share something between callers, so that the one who takes all it can leaves room for others."""

from collections import Counter
from dataclasses import dataclass, field

from .drain import Overloaded

RATIO = 9
"""For requests and runs: how many times what it leaves free a caller may hold."""


def is_within_share(held: float, wanted: float, free: float, ratio: float) -> bool:
    """A caller may hold `ratio` times what it leaves free. One with nothing may take the rest.

    With 9, a lone caller gets nine tenths. As others come, less is free, so it is refused until it
    holds no more than they may. With 0 there are no shares, because there can be no other caller.
    """
    left = free - wanted
    return left >= 0 and not (ratio and held and held + wanted > ratio * left)


@dataclass
class Shares:
    size: int
    what: str
    """For the error's text."""
    ratio: float = 0
    used: int = 0
    given_back: int = 0
    """In all, so far."""
    _held: Counter[str] = field(default_factory=Counter)

    def has_room(self, caller: str, amount: int, *, growing: int = 0) -> bool:
        """`growing` is what the same piece of work holds already."""
        held, free = self._held[caller] - growing, self.size - self.used + growing
        return not (held or amount) or is_within_share(held, growing + amount, free, self.ratio)

    def check(self, caller: str, amount: int, *, growing: int = 0) -> None:
        if not self.has_room(caller, amount, growing=growing):
            is_full = self.used + amount > self.size
            whose = "the service is at its limit" if is_full else "this caller is at its share"
            raise Overloaded(f"{whose} of {self.what}")

    def add(self, caller: str, amount: int) -> None:
        """Whether there is room or not. A negative amount gives back."""
        self.used += amount
        self.given_back -= min(amount, 0)
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]
