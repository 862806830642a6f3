"""Share something between callers, so that the one who takes all it can leaves room for others."""

from collections import Counter
from dataclasses import dataclass, field

from .drain import Overloaded

# A caller may hold this many times what it leaves free. Alone, it gets nine tenths. As others come,
# less is free, so it is refused until it holds no more than they may.
_RATIO = 9


def is_within_share(held: float, wanted: float, free: float, *, contested: bool) -> bool:
    """`contested` says that there may be another caller. One with nothing may take the rest."""
    left = free - wanted
    return left >= 0 and not (contested and held and held + wanted > _RATIO * left)


@dataclass
class Shares:
    size: int
    what: str
    """For the error's text."""
    contested: bool = False
    used: int = 0
    given_back: int = 0
    """In all, so far."""
    _held: Counter[str] = field(default_factory=Counter)

    def has_room(self, caller: str, amount: int) -> bool:
        held, free = self._held[caller], self.size - self.used
        return not (held or amount) or is_within_share(held, amount, free, contested=self.contested)

    def check(self, caller: str, amount: int) -> None:
        if not self.has_room(caller, amount):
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
