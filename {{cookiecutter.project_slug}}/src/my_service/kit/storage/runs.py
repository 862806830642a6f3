"""Transactions on runs. A run's status, last event and conversation always change together."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.contract import Message
from ..agent.records import Record
from ..concurrency.drain import Overloaded
from ..events import Event
from ..problems import Problem
from . import approvals, conversations, steps
from .database import dumps, new_id, take_turns
from .tables import run_events, runs

r, e = runs.c, run_events.c

Enqueue = Callable[[sa.Connection, str], object]

_OPEN_STATUSES = ("queued", "running", "waiting")
_OPEN = r.status.in_(_OPEN_STATUSES)
_ACTIVE = r.status.in_(["queued", "running"])  # It has a workflow, and a place in the backlog.
_BACKLOG_LOCK = 0xBAC106
_PAGE = 500


@dataclass(frozen=True, kw_only=True)
class Order:
    owner: str
    caller: str
    conversation_id: str | None
    messages: list[Message]
    idempotency_key: str | None
    request_id: str


def accept(
    connection: sa.Connection,
    order: Order,
    enqueue: Enqueue,
    max_runs: int,
    max_bytes: int,
) -> dict[str, Any]:
    """The outbox: the question, the run and its place in the queue share one commit."""
    take_turns(connection, _BACKLOG_LOCK)
    asked = dumps(order.messages)
    if order.idempotency_key is not None:
        same_key = (r.owner == order.owner) & (r.idempotency_key == order.idempotency_key)
        if earlier := connection.execute(runs.select().where(same_key)).first():
            if (from_json(earlier.asked), earlier.conversation_id) != (
                order.messages,
                order.conversation_id,
            ):
                raise Problem(422, "invalid_request", "that Idempotency-Key had another body")
            return describe(connection, order.owner, earlier.id)
    if connection.execute(sa.select(sa.func.count()).where(_ACTIVE)).scalar_one() >= max_runs:
        raise Overloaded("the backlog of runs is full")
    identifier = new_id()
    if order.conversation_id is not None:
        conversations.begin_turn(
            connection,
            owner=order.owner,
            identifier=order.conversation_id,
            asked=order.messages,
            holder=identifier,
            replica=None,
            max_bytes=max_bytes,
        )
    values = {name: value for name, value in vars(order).items() if name != "messages"}
    values["caller"] = None if order.caller == order.owner else json.dumps(order.caller)
    connection.execute(
        runs.insert(), {**values, "id": identifier, "asked": asked, "status": "queued"}
    )
    enqueue(connection, identifier)
    return {"id": identifier, "status": "queued", "conversation_id": order.conversation_id}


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


def events_after(
    connection: sa.Connection, owner: str, identifier: str, number: int
) -> tuple[str, Sequence[sa.Row[int, str, str]]]:
    """With the run's status. For a finished run, they always include its last event."""
    run = require(connection, owner, identifier)
    if run.status not in _OPEN_STATUSES:
        number = min(number, run.last_event - 1)
    query = sa.select(e.number, e.name, e.data).where(e.run_id == identifier, e.number > number)
    return run.status, connection.execute(query.order_by(e.number).limit(_PAGE)).all()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One execution of a run. Only the latest may add to the run."""

    id: str
    run_id: str
    caller: str
    request_id: str
    messages: list[Message]
    last_event: int
    resumed: bool
    journal: dict[str, Record]
    verdicts: dict[str, str]
    turn: tuple[str, int] | None
    """Its conversation, and its position there."""


class Revoked(Problem):
    def __init__(self) -> None:
        super().__init__(409, "revoked", "the run has ended, or another attempt has taken it over")


def workflow_id(identifier: str, waits: int) -> str:
    """A workflow ends when its run waits for a person, and DBOS never starts the same id again."""
    return f"{identifier}.{waits}" if waits else identifier


def run_of(workflow: str) -> str:
    return workflow.partition(".")[0]


def begin(connection: sa.Connection, workflow: str, attempt: str) -> Attempt | None:
    """Take the run over. Returns None if this workflow has no more to do."""
    identifier, _, waits = workflow.partition(".")
    claim = runs.update().where(r.id == identifier, r.waits == int(waits or 0), _ACTIVE)
    # Two updates, because the first returns the attempt before this one, and locks the row.
    run = connection.execute(claim.values(status="running").returning(runs)).first()
    if run is None:
        return None
    connection.execute(claim.values(attempt=attempt))
    last, resumed = run.last_event, run.attempt is not None
    if last:
        last = add_events(connection, identifier, last, [Event("restart", {})])
    messages, turn = from_json(run.asked), None
    if run.conversation_id is not None:
        position = conversations.position_held(connection, run.conversation_id, identifier) or 0
        turn = run.conversation_id, position
        messages = conversations.continued(conversations.history(connection, *turn), messages)
    return Attempt(
        id=attempt,
        run_id=identifier,
        caller=run.owner if run.caller is None else json.loads(run.caller),
        request_id=run.request_id,
        messages=messages,
        last_event=last,
        resumed=resumed,
        journal=steps.read(connection, identifier) if resumed else {},
        verdicts=approvals.verdicts(connection, identifier) if run.waits else {},
        turn=turn,
    )


def append(connection: sa.Connection, attempt: Attempt, after: int, events: list[Event]) -> None:
    """Does nothing if it has committed before, or if the run is no longer this attempt's."""
    if _hold(connection, attempt, r.last_event == after):
        add_events(connection, attempt.run_id, after, events)


def write_step(connection: sa.Connection, attempt: Attempt, key: str, record: Record) -> Record:
    """An attempt that has lost the run can start nothing. It can still say how a tool ended."""
    if not (steps.ends_an_effect(record) or _hold(connection, attempt)):
        raise Revoked
    return steps.write(connection, steps.Job(attempt.run_id, attempt.run_id), key, record)


def save_tool_calls(
    connection: sa.Connection, attempt: Attempt, replies: list[Message], has_run: bool
) -> None:
    """Into the run's conversation. A tool that was running when the run ended still gets there."""
    if attempt.turn is None:
        return
    conversations.lock(connection, attempt.turn[0])
    if not (has_run or _hold(connection, attempt)):
        raise Revoked
    if connection.scalar(sa.select(r.attempt).where(r.id == attempt.run_id)) == attempt.id:
        conversations.save_tool_calls(connection, *attempt.turn, replies)


def _hold(connection: sa.Connection, attempt: Attempt, *also: sa.ColumnElement[bool]) -> bool:
    """Lock the run, if it is still open and still this attempt's."""
    mine = runs.update().where(r.id == attempt.run_id, _OPEN, r.attempt == attempt.id, *also)
    return bool(connection.execute(mine.values(attempt=attempt.id)).rowcount)


def finish(
    connection: sa.Connection,
    identifier: str,
    attempt: str | None,
    ending: Problem | dict[str, Any],
    replies: list[Message] | None = None,
) -> None:
    """The first ending wins. With no `attempt`, it ends the run whoever has it."""
    status = "succeeded"
    if isinstance(ending, Problem):
        status = "cancelled" if ending.code == "cancelled" else "failed"
    conversations.lock(
        connection, sa.select(r.conversation_id).where(r.id == identifier).scalar_subquery()
    )
    query = runs.update().where(r.id == identifier, _OPEN).values(status=status).returning(runs)
    run = connection.execute(query.where(r.attempt == attempt) if attempt else query).first()
    if run is None:
        return
    failed = isinstance(ending, Problem)
    data = ending.body(run.request_id) if isinstance(ending, Problem) else ending
    add_events(connection, identifier, run.last_event, [Event("error" if failed else "done", data)])
    steps.keep_only_effects(connection, identifier)
    if run.waits:
        approvals.close(connection, identifier, "cancelled")
    if run.conversation_id is not None:
        conversations.end_turn(connection, run.conversation_id, identifier, replies)


def cancel(connection: sa.Connection, owner: str, identifier: str) -> dict[str, Any]:
    require(connection, owner, identifier)
    finish(connection, identifier, None, Problem(409, "cancelled", "the run was cancelled"))
    return describe(connection, owner, identifier)


def still_open(connection: sa.Connection, workflows: Collection[str]) -> dict[str, str | None]:
    """The workflows that have more to do, each with the attempt that has its run."""
    wanted = [*map(run_of, workflows)]
    query = sa.select(r.id, r.waits, r.attempt).where(r.id.in_(wanted), _ACTIVE)
    current = {workflow_id(run.id, run.waits): run.attempt for run in connection.execute(query)}
    return {workflow: current[workflow] for workflow in workflows if workflow in current}


def add_events(connection: sa.Connection, identifier: str, after: int, events: list[Event]) -> int:
    rows = [
        {"run_id": identifier, "number": number, "name": name, "data": dumps(data)}
        for number, (name, data) in enumerate(events, after + 1)
    ]
    last = after + len(rows)
    connection.execute(run_events.insert(), rows)
    connection.execute(runs.update().where(r.id == identifier).values(last_event=last))
    return last


def require(connection: sa.Connection, owner: str, identifier: str) -> sa.Row[str, int, str]:
    query = sa.select(r.status, r.last_event, r.conversation_id)
    run = connection.execute(query.where(r.id == identifier, r.owner == owner)).first()
    if run is None:
        raise conversations.not_found("run")
    return run
