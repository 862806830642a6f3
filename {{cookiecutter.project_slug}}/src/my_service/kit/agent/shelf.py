"""Where the journals of chats with an `Idempotency-Key` are kept between their attempts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import anyio
from pydantic_core import to_json

from .journal import Write
from .records import Record

KEPT_FOR = 24 * 3600
_MAX_BYTES = 16 * 1024 * 1024
_BYTES_PER_ENTRY = 1000  # Roughly what Python's own objects add.


class Shelf(Protocol):
    @property
    def shared(self) -> bool:
        """Whether every replica uses it, so that a job which it lacks has done nothing."""

    def former_ids(self, caller: str) -> Sequence[str]:
        """Who else the caller may have been, when a job that is still here was started."""

    async def open(self, job: str, belongs_to: str | None) -> tuple[dict[str, Record], Write]:
        """The job's records so far, and the means to add to them.

        `belongs_to` is the id of whatever they are to be deleted with.
        """


@dataclass
class _Job:
    expires: float
    size: int = 0
    records: dict[str, Record] = field(default_factory=dict)


class MemoryShelf:
    """For a service with no database. When it is full, the oldest jobs are forgotten."""

    shared = False

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._jobs: dict[str, _Job] = {}
        self._size, self._max_bytes = 0, max_bytes

    def former_ids(self, caller: str) -> Sequence[str]:
        return ()

    async def open(self, job: str, belongs_to: str | None) -> tuple[dict[str, Record], Write]:
        self._forget_oldest()
        if job not in self._jobs:
            self._jobs[job] = _Job(anyio.current_time() + KEPT_FOR)
            self._grow(job, self._jobs[job], 0)
        kept = self._jobs[job]

        async def write(key: str, record: Record) -> Record:
            stored = kept.records.get(key)
            if stored is None or (stored["result"] is None and record["result"] is not None):
                kept.records[key] = record
                self._grow(job, kept, len(to_json(record)))
            return kept.records[key]

        return kept.records, write

    def _grow(self, job: str, kept: _Job, size: int) -> None:
        if self._jobs.get(job) is kept:  # Otherwise it was forgotten while it ran.
            kept.size += size + _BYTES_PER_ENTRY
            self._size += size + _BYTES_PER_ENTRY

    def _forget_oldest(self) -> None:
        while oldest := next(iter(self._jobs), None):
            if self._size <= self._max_bytes and self._jobs[oldest].expires > anyio.current_time():
                return
            self._size -= self._jobs.pop(oldest).size
