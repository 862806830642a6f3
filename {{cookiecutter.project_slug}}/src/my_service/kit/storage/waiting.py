"""Transactions that put a run to rest until a person answers, and queue it again.

A waiting run is only rows. Its workflow has ended, and the last answer starts another.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from ..agent.contract import ToolCall
from ..events import Event
from ..problems import Problem
from . import approvals, conversations, run_views, runs
from .database import new_id
from .tables import runs as table

r = table.c


def begin(
    connection: sa.Connection, attempt: runs.Attempt, calls: Mapping[str, ToolCall], patience: float
) -> None:
    """Does nothing if it has committed before, or if the run is no longer this attempt's."""
    _lock(connection, attempt.run_id)
    mine = table.update().where(r.id == attempt.run_id, r.status == "running")
    resting = mine.values(status="waiting", waits=r.waits + 1, attempt=new_id())
    last = connection.scalar(resting.where(r.attempt == attempt.id).returning(r.last_event))
    if last is not None:
        asked = approvals.ask(connection, attempt.run_id, calls, patience)
        runs.add_events(connection, attempt.run_id, last, [Event("approval", c) for c in asked])


def answer(
    connection: sa.Connection,
    owner: str,
    identifier: str,
    call_id: str,
    approved: bool,
    enqueue: runs.Enqueue,
) -> dict[str, Any]:
    run_views.require(connection, owner, identifier)
    _lock(connection, identifier)
    approvals.expire(connection, identifier)
    given = "approved" if approved else "refused"
    if (verdict := approvals.answer(connection, identifier, call_id, given)) is None:
        raise conversations.not_found("call that waits for approval")
    if verdict != given:
        raise Problem(409, "conflict", f"that call is already settled: {verdict}")
    _go_on_if_answered(connection, identifier, enqueue)
    return run_views.describe(connection, owner, identifier)


def due(connection: sa.Connection, max_runs: int) -> set[str]:
    """Runs to expire now. However many are overdue, they leave half of the backlog to new ones."""
    if not approvals.overdue_runs(connection, 1):
        return set()
    ahead = runs.backlog(connection, "")
    room = max(1, max_runs // 2) - ahead.own - ahead.others
    return approvals.overdue_runs(connection, max(0, min(100, room)))


def expire(connection: sa.Connection, identifier: str, enqueue: runs.Enqueue) -> None:
    _lock(connection, identifier)
    approvals.expire(connection, identifier)
    _go_on_if_answered(connection, identifier, enqueue)


def _lock(connection: sa.Connection, identifier: str) -> None:
    """Or two answers at once might each leave it to the other to queue the run."""
    runs.lock_conversation(connection, identifier)
    connection.execute(table.update().where(r.id == identifier).values(waits=r.waits))


def _go_on_if_answered(connection: sa.Connection, identifier: str, enqueue: runs.Enqueue) -> None:
    if approvals.unanswered(connection, [identifier])[identifier]:
        return
    waiting = (r.id == identifier) & (r.status == "waiting")
    if run := connection.execute(sa.select(r.waits, r.owner).where(waiting)).first():
        ahead = runs.backlog(connection, run.owner)
        wake = table.update().where(waiting).values(status="queued", place=ahead.next_place)
        connection.execute(wake)
        enqueue(connection, runs.workflow_id(identifier, run.waits), ahead)
