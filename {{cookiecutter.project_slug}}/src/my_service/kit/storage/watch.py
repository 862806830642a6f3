"""Let any number of readers follow runs, at the cost of one poll for the replica.

A writer on this replica hands its events over. What other replicas write is seen by the poll.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import anyio

from . import run_views
from .database import Database, Unavailable
from .run_views import Progress, StoredEvent

_QUICKEST_POLL, _SLOWEST_POLL = 0.05, 0.5
_LEAST_PAUSE, _PAUSE_FOR_EACH_RUN = 0.01, 0.0003


@dataclass
class Followed:
    run_id: str
    progress: Progress | None
    """None once it has been deleted."""
    readers: int = 0
    changed: anyio.Event = field(default_factory=anyio.Event)
    reading: anyio.Lock = field(default_factory=anyio.Lock)
    latest: list[StoredEvent] = field(default_factory=list)
    """What was read or published last, which the other readers want too."""


class Watch:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._followed: dict[str, Followed] = {}
        self._due = anyio.Event()

    def wake(self, run_id: str) -> None:
        if run_id in self._followed:
            self._due.set()

    def publish(self, run_id: str, status: str, committed: list[StoredEvent]) -> None:
        followed, last = self._followed.get(run_id), committed[-1].number if committed else 0
        if followed and followed.progress and last > followed.progress.last_event:
            followed.progress, followed.latest = Progress(status, last), committed
            _announce(followed)

    def wake_readers(self) -> None:
        for followed in self._followed.values():
            _announce(followed)

    @contextmanager
    def following(self, run_id: str, progress: Progress) -> Iterator[Followed]:
        """The caller has checked whose run it is."""
        followed = self._followed.setdefault(run_id, Followed(run_id, progress))
        followed.readers += 1
        self._due.set()
        try:
            yield followed
        finally:
            followed.readers -= 1
            if not followed.readers:
                del self._followed[run_id]

    async def events_after(self, followed: Followed, number: int) -> list[StoredEvent]:
        """Call it when there are some. There are none if the run has just been deleted."""
        async with followed.reading:
            page = followed.latest
            if not (page and page[0].number <= number + 1 <= page[-1].number):
                page = await self._database.run(run_views.events_after, followed.run_id, number)
                followed.latest = page
        return [event for event in page if event.number > number]

    async def run(self) -> None:
        wait = _QUICKEST_POLL
        while True:
            with anyio.move_on_after(wait if self._followed else None):
                await self._due.wait()
            self._due, asked = anyio.Event(), self._followed.copy()
            wait = min(wait * 1.5, _SLOWEST_POLL)
            with suppress(Unavailable):
                found = (
                    await self._database.run(run_views.progress_of, list(asked)) if asked else {}
                )
                for run_id, followed in asked.items():
                    if _is_news(found.get(run_id), followed.progress):
                        followed.progress, wait = found.get(run_id), _QUICKEST_POLL
                        _announce(followed)
            # The more runs there are to ask about, the less often, so that it stays cheap.
            await anyio.sleep(_LEAST_PAUSE + len(asked) * _PAUSE_FOR_EACH_RUN)


def _is_news(found: Progress | None, known: Progress | None) -> bool:
    """More may have been published while the poll was under way."""
    return found != known and not (found and known and found.last_event < known.last_event)


def _announce(followed: Followed) -> None:
    followed.changed.set()
    followed.changed = anyio.Event()
