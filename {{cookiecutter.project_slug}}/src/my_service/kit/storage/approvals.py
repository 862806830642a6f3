"""The calls about which runs have asked a person, and the answers.

Each is under its call's key in the journal, which comes from the tool's name and its arguments. So
an answer can let only those arguments run, and the journal lets them run only once.
"""

import time
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.contract import ToolCall, unique_call_id
from .database import dumps
from .tables import approvals

a = approvals.c

_UNANSWERED = a.verdict.is_(None)


def ask(
    connection: sa.Connection, run_id: str, calls: Mapping[str, ToolCall], patience: float
) -> list[dict[str, str]]:
    """Returns the calls as clients see them. No id is used twice, or a late answer might fit."""
    taken = {from_json(row.call)["id"] for row in _of_run(connection, run_id)}
    shown = [call.as_event() | {"id": unique_call_id(call.id, taken)} for call in calls.values()]
    about = {"run_id": run_id, "expires": time.time() + patience}
    rows = [
        {**about, "key": key, "position": len(taken) + place, "call": dumps(call)}
        for place, (key, call) in enumerate(zip(calls, shown, strict=True))
    ]
    connection.execute(approvals.insert(), rows)
    return shown


def unanswered(connection: sa.Connection, run_ids: Collection[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {run_id: [] for run_id in run_ids}
    query = sa.select(a.run_id, a.call).where(a.run_id.in_(run_ids), _UNANSWERED)
    for run_id, call in connection.execute(query.order_by(a.position)) if run_ids else ():
        found[run_id].append(from_json(call))
    return found


def verdicts(connection: sa.Connection, run_id: str) -> dict[str, str]:
    return {row.key: row.verdict for row in _of_run(connection, run_id) if row.verdict}


def answer(connection: sa.Connection, run_id: str, call_id: str, verdict: str) -> str | None:
    """The first verdict stands, and is returned. None if the run has asked about no such call."""
    for row in _of_run(connection, run_id):
        if from_json(row.call)["id"] == call_id:
            close(connection, run_id, verdict, a.key == row.key)
            return str(row.verdict or verdict)
    return None


def close(
    connection: sa.Connection, run_id: str, verdict: str, *only: sa.ColumnElement[bool]
) -> None:
    query = approvals.update().where(a.run_id == run_id, _UNANSWERED, *only)
    connection.execute(query.values(verdict=verdict, expires=None))


def expire(connection: sa.Connection, run_id: str) -> None:
    close(connection, run_id, "expired", a.expires < time.time())


def overdue_runs(connection: sa.Connection, limit: int) -> set[str]:
    """An index answers this, however many are waiting."""
    return set(connection.scalars(sa.select(a.run_id).where(a.expires < time.time()).limit(limit)))


def _of_run(connection: sa.Connection, run_id: str) -> list[sa.Row[str, str, str]]:
    return list(connection.execute(sa.select(a.key, a.call, a.verdict).where(a.run_id == run_id)))
