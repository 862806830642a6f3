"""Transactions that only read runs."""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json

from . import approvals, conversations, steps
from .tables import run_events, runs

r, e = runs.c, run_events.c

OPEN_STATUSES = ("queued", "running", "waiting")
_PAGE = 500
_PROGRESS = {
    dialect: sa.select(r.id, r.status, r.last_event).where(among)
    for dialect, among in [
        ("sqlite", r.id.in_(sa.bindparam("ids", expanding=True))),
        # psycopg takes far longer over a thousand parameters than over one array.
        ("postgresql", r.id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.String)))),
    ]
}
_OWNED = sa.select(r.status, r.last_event, r.conversation_id).where(
    r.id == sa.bindparam("run"), r.owner == sa.bindparam("who")
)
_EVENTS = (
    sa.select(e.number, e.name, e.data)
    .where(e.run_id == sa.bindparam("run"), e.number > sa.bindparam("after"))
    .order_by(e.number)
    .limit(_PAGE)
)


class Progress(NamedTuple):
    status: str
    last_event: int


class StoredEvent(NamedTuple):
    number: int
    name: str
    json: str


def require(connection: sa.Connection, owner: str, identifier: str) -> sa.Row[str, int, str]:
    run = connection.execute(_OWNED, {"run": identifier, "who": owner}).first()
    if run is None:
        raise conversations.not_found("run")
    return run


def describe(connection: sa.Connection, owner: str, identifier: str) -> dict[str, Any]:
    run = require(connection, owner, identifier)
    wanted = e.name.in_(["token", "restart", "done", "error"]) & (e.number <= run.last_event)
    query = sa.select(e.name, e.data).where(e.run_id == identifier, wanted).order_by(e.number)
    tokens: list[str] = []
    ending: dict[str, Any] = {}
    for name, data in connection.execute(query):
        if name == "token":
            tokens.append(from_json(data)["text"])
        elif name == "restart":
            tokens.clear()
        else:
            ending = from_json(data) if name == "done" else {"error": from_json(data)}
    state = {"id": identifier, "status": run.status, "text": "".join(tokens), **ending}
    state |= {"conversation_id": run.conversation_id}
    if run.status == "waiting":
        state["approvals"] = approvals.unanswered(connection, [identifier])[identifier]
    return {**state, "effects": steps.effects_of(connection, identifier)}


def page(
    connection: sa.Connection, owner: str, before: str | None, limit: int, **equal: str | None
) -> list[dict[str, Any]]:
    query = sa.select(r.id, r.status, r.conversation_id).where(r.owner == owner)
    query = query.where(*(r[name] == each for name, each in equal.items() if each is not None))
    query = query.where(r.id < before) if before else query
    rows = connection.execute(query.order_by(r.id.desc()).limit(limit)).mappings().all()
    waiting = [row["id"] for row in rows if row["status"] == "waiting"]
    asked = approvals.unanswered(connection, waiting)
    return [{**row, "approvals": asked.get(row["id"], [])} for row in rows]


def progress_of(connection: sa.Connection, identifiers: Collection[str]) -> dict[str, Progress]:
    rows = connection.execute(_PROGRESS[connection.dialect.name], {"ids": list(identifiers)})
    return {identifier: Progress(status, last) for identifier, status, last in rows}


def events_after(connection: sa.Connection, identifier: str, number: int) -> list[StoredEvent]:
    rows = connection.execute(_EVENTS, {"run": identifier, "after": number})
    return [StoredEvent(*row) for row in rows]
