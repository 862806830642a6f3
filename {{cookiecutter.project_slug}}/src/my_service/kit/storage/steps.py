"""Journals in the database: the model steps and tool calls of runs, and of chats with a key."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.journal import UNKNOWN, Write
from ..agent.records import Record
from ..agent.shelf import KEPT_FOR
from .database import Database, dumps
from .tables import steps

s = steps.c

# SQLAlchemy has no portable upsert, but SQLite and PostgreSQL both accept this one.
_ADD = sa.text("""
    INSERT INTO agent_steps (job, key, run_id, conversation_id, record, settled, effect, created)
    VALUES (:job, :key, :run_id, :conversation_id, :record, :settled, :effect, :created)
    ON CONFLICT (job, key) DO UPDATE
    SET record = excluded.record, settled = excluded.settled, effect = excluded.effect
    WHERE excluded.settled AND NOT agent_steps.settled
""")
_ONE = (s.job == sa.bindparam("of_job")) & (s.key == sa.bindparam("at_key"))
_SETTLE = steps.update().where(_ONE, ~s.settled).values(settled=True, effect=True)
_READ = sa.select(s.record).where(_ONE)
_KEEP_ONLY_EFFECTS = steps.delete().where(s.job == sa.bindparam("of_job"), ~s.effect)


@dataclass(frozen=True)
class Job:
    id: str
    run_id: str | None = None
    conversation_id: str | None = None


def read(connection: sa.Connection, job: str) -> dict[str, Record]:
    rows = connection.execute(sa.select(s.key, s.record).where(s.job == job))
    return {key: from_json(record) for key, record in rows}


def ends_an_effect(record: Record) -> bool:
    return "claim" in record and record["result"] is not None


def write(connection: sa.Connection, job: Job, key: str, record: Record) -> Record:
    """See `Write` in the agent's journal. It is safe to repeat."""
    text, where = dumps(record), {"of_job": job.id, "at_key": key}
    if ends_an_effect(record):  # Never an insert: its run may have been deleted while it ran.
        changed = connection.execute(_SETTLE, where | {"record": text}).rowcount
    else:
        row = {"job": job.id, "run_id": job.run_id, "conversation_id": job.conversation_id}
        state = {"settled": record["result"] is not None, "effect": "claim" in record}
        values = {**row, **state, "key": key, "record": text, "created": time.time_ns() // 1000}
        changed = connection.execute(_ADD, values).rowcount
    stored = None if changed else connection.scalar(_READ, where)
    return record if stored is None else dict(from_json(stored))


def effects_of(connection: sa.Connection, run_id: str) -> list[dict[str, Any]]:
    query = sa.select(s.record).where(s.job == run_id, s.effect).order_by(s.created)
    return [
        {name: record[name] for name in ("id", "name", "arguments")}
        | (record["result"] or vars(UNKNOWN))
        for record in map(from_json, connection.scalars(query))
    ]


def keep_only_effects(connection: sa.Connection, run_id: str) -> None:
    connection.execute(_KEEP_ONLY_EFFECTS, {"of_job": run_id})


def forget_conversation(connection: sa.Connection, identifier: str) -> None:
    connection.execute(steps.delete().where(s.conversation_id == identifier))


def forget_old_chats(connection: sa.Connection) -> None:
    oldest = int((time.time() - KEPT_FOR) * 1e6)
    connection.execute(steps.delete().where(s.run_id.is_(None), s.created < oldest))


@dataclass(frozen=True)
class DatabaseShelf:
    database: Database
    key_ids: Mapping[str, Sequence[str]]
    """Of each named caller's keys."""
    shared: bool = True

    def former_ids(self, caller: str) -> Sequence[str]:
        return self.key_ids.get(caller, ())

    async def open(self, job: str, belongs_to: str | None) -> tuple[dict[str, Record], Write]:
        async def write_step(key: str, record: Record) -> Record:
            # In an outage a chat fails quickly, unless it holds a result that would be lost.
            run = self.database.insist if ends_an_effect(record) else self.database.run
            return await run(write, Job(job, None, belongs_to), key, record)

        return await self.database.run(read, job), write_step
