"""Show that this replica is alive, and pick up after those that are not.

DBOS recovers a replica's runs when told to. Deciding that a replica is gone is up to us.
"""

import logging
import math
from collections import Counter

import anyio
import sqlalchemy as sa

from ..problems import Problem
from ..runtime.settings import KitSettings
from . import conversations, runs, steps, waiting
from .database import Database, Unavailable, reason_for
from .engine import Engine
from .runner import Runner
from .stored_turns import StoredTurns
from .tables import replicas

log = logging.getLogger(__name__)

_MOST_FAILURES = 10


def beat(connection: sa.Connection, replica: str) -> dict[str, int]:
    """Return every replica's count of beats."""
    mine = replicas.update().where(replicas.c.id == replica).values(beats=replicas.c.beats + 1)
    if not connection.execute(mine).rowcount:
        connection.execute(replicas.insert(), {"id": replica, "beats": 0})
    return {row.id: row.beats for row in connection.execute(replicas.select())}


def leave(connection: sa.Connection, replica: str) -> None:
    connection.execute(replicas.delete().where(replicas.c.id == replica))


class Upkeep:
    def __init__(
        self,
        database: Database,
        engine: Engine,
        runner: Runner,
        turns: StoredTurns,
        settings: KitSettings,
    ) -> None:
        self._database, self._engine, self._turns = database, engine, turns
        self._timeout, self._max_runs = settings.replica_timeout, settings.max_runs
        self._runner = runner
        self._next_expiry = -math.inf
        self._failures: Counter[str] = Counter()
        self._idle_rounds: dict[str, int] = {}
        # Each replica's count of beats, and when we first saw that count. The time is by our own
        # clock, because machines' clocks disagree.
        self._seen: dict[str, tuple[int, float]] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._round()
            except (Unavailable, sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
                log.warning(
                    "upkeep is waiting for the database", extra={"reason": reason_for(error)}
                )
                # Start the clocks again. No replica could beat during the outage, and none is dead
                # for that.
                self._seen.clear()
            await anyio.sleep(min(1, self._timeout / 4))

    async def _round(self) -> None:
        # List the work before the replicas. A replica registers before it takes any work, so in
        # this order a new replica is never mistaken for a dead one.
        held = await self._database.run(conversations.held_by_requests)
        pending = await self._engine.pending()
        alive = await self._alive()
        if gone := set(pending.values()) - alive:
            log.info("recovering runs", extra={"replicas": sorted(gone)})
            await self._engine.recover(gone)
        await self._turns.release_abandoned(held, alive)
        await self._resume_dropped(pending)
        await self._forget_closed()
        for run in await self._database.run(waiting.due, self._max_runs):
            await self._database.run(waiting.expire, run, self._engine.enqueue)
        if anyio.current_time() > self._next_expiry:
            self._next_expiry = anyio.current_time() + 60
            await self._database.run(steps.forget_old_chats)

    async def _resume_dropped(self, pending: dict[str, str]) -> None:
        """Queue again any run that DBOS gave to this replica, and that no task here is running.

        A run that is just starting or finishing looks the same, so wait for several rounds.
        """
        mine = {run for run, replica in pending.items() if replica == self._turns.replica}
        idle = mine.difference(self._runner.executing)
        self._idle_rounds = {run: self._idle_rounds.get(run, 0) + 1 for run in idle}
        for run in (run for run in idle if self._idle_rounds[run] % 4 == 0):
            await self._engine.resume(run)

    async def _forget_closed(self) -> None:
        """An ended workflow is of no more use, and a cancelled run must lose its place in line."""
        ended, queued = await self._engine.ended(), await self._engine.newest_queued()
        if not (ended or queued):
            return
        unfinished = await self._database.run(runs.still_open, ended.keys() | queued)
        for workflow in ended.keys() & unfinished.keys():
            # DBOS ends a workflow if one of its own writes fails, as on a full disk.
            if ended[workflow] or self._failures[runs.run_of(workflow)] >= _MOST_FAILURES:
                problem = Problem(500, "internal", "the run could not be finished")
                await self._database.run(runs.finish, runs.run_of(workflow), None, problem)
            else:
                await self._database.run(runs.requeue, workflow, self._engine.enqueue)
                self._failures[runs.run_of(workflow)] += 1
        if closed := ended.keys() | (queued - unfinished.keys()):
            await self._engine.forget(closed)

    async def _alive(self) -> set[str]:
        counts = await self._database.run(beat, self._turns.replica)
        now, before = anyio.current_time(), self._seen
        self._seen = {
            replica: before[replica] if before.get(replica, (None,))[0] == count else (count, now)
            for replica, count in counts.items()
        }
        silent = {each for each, (_, since) in self._seen.items() if now - since > self._timeout}
        for replica in silent:
            await self._database.run(leave, replica)
        return counts.keys() - silent
