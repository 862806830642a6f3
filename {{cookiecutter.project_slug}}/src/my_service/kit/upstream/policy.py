"""The limits for one upstream, and where metrics and traces plug in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import httpx

End = Callable[[BaseException | None, int | None], None]
"""Takes the error that ended an attempt, and the status of its reply."""


class Observer:
    """This one does nothing."""

    def begin(self, name: str, request: httpx.Request, headers: dict[str, str]) -> End:
        """An attempt begins. It may add to `headers`. What it returns is told how that ended."""
        return lambda error, status: None

    def attempt(self, name: str) -> AbstractContextManager[object]:
        """The same for work that is a block of code."""
        return nullcontext()

    def retry(self, name: str) -> None:
        pass

    def pool(self, name: str, in_use: Callable[[], int]) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits for one upstream. Durations are seconds."""

    timeout: float = 10
    """One attempt in total: the wait for a connection, and the whole body."""
    idle_timeout: float | None = None
    """The longest wait for more of a reply. In `call`, between two calls of `Reply.progress()`."""
    attempts: int = 3
    """For a call that may be repeated, the first attempt included."""
    max_connections: int = 1000
    """Further calls wait for a connection, within their timeout."""
    max_bytes: int = 8 * 1024 * 1024
    """For a reply that is read whole, after it has been inflated, and for one line of a stream."""
    observer: Observer = field(default_factory=Observer)
