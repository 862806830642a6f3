"""Transactions on runs. A run's status, last event and conversation always change together."""

import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.contract import Message
from ..agent.records import Record
from ..concurrency.drain import Overloaded
from ..concurrency.shares import RATIO, is_within_share
from ..events import Event
from ..problems import Problem
from ..runtime.settings import KitSettings
from . import approvals, conversations, owners, steps
from .database import dumps, new_id, take_turns
from .run_views import OPEN_STATUSES, StoredEvent, describe, require
from .tables import conversations as conversation_table
from .tables import run_events, runs

r = runs.c


class Backlog(NamedTuple):
    """The runs that are queued or running, as one owner sees them."""

    own: int = 0
    others: int = 0
    next_place: int = 1
    """One past its own last run, or past the front of the queue. So callers take turns."""


Enqueue = Callable[[sa.Connection, str, Backlog], object]
"""Takes a workflow's id."""

# With `in_`, SQLAlchemy would write the statement anew for each call.
_OPEN = sa.or_(*(r.status == each for each in OPEN_STATUSES))
_ACTIVE = (r.status == "queued") | (r.status == "running")  # It has a workflow, and a place.
_BACKLOG_LOCK = 0xBAC106
_LAST_PLACE = 2**31 - 1  # Places start again whenever the backlog is empty.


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
    settings: KitSettings,
    key_ids: Sequence[str],
) -> dict[str, Any]:
    """The outbox: the question, the run and its place in the queue share one commit."""
    take_turns(connection, _BACKLOG_LOCK)
    if key_ids:  # The first try may have reached a replica on which its key has no name yet.
        owners.adopt(connection, {order.caller: key_ids})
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
    ahead = backlog(connection, order.owner)
    free = settings.max_runs - ahead.own - ahead.others
    if not is_within_share(ahead.own, 1, free, settings.has_several_callers * RATIO):
        raise Overloaded("the backlog of runs is full" + (" for this caller" if free > 0 else ""))
    identifier = new_id()
    if order.conversation_id is not None:
        conversations.begin_turn(
            connection,
            owner=order.owner,
            identifier=order.conversation_id,
            asked=order.messages,
            holder=identifier,
            replica=None,
            max_bytes=settings.max_body_bytes,
        )
    values = {name: value for name, value in vars(order).items() if name != "messages"}
    values["caller"] = None if order.caller == order.owner else json.dumps(order.caller)
    values |= {"id": identifier, "asked": asked, "status": "queued", "place": ahead.next_place}
    connection.execute(_ACCEPT, values)
    enqueue(connection, identifier, ahead)
    return {"id": identifier, "status": "queued", "conversation_id": order.conversation_id}


def backlog(connection: sa.Connection, owner: str) -> Backlog:
    everybody, own, own_last, front = connection.execute(_BACKLOG, {"who": owner}).one()
    return Backlog(own, everybody - own, min(max(own_last or 0, front or 0) + 1, _LAST_PLACE))


def weigh(connection: sa.Connection, workflow: str) -> tuple[str, int] | None:
    """The run's caller, and the size of its messages. None if it has been deleted."""
    run = connection.execute(_WEIGH, {"run": run_of(workflow)}).first()
    return None if run is None else (_caller_of(run), run.size or conversations.size_of(run.asked))


def _caller_of(run: Any) -> str:
    return str(run.owner if run.caller is None else json.loads(run.caller))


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
    """A workflow ends when its run waits for a person, or if it fails. DBOS uses no id twice."""
    return f"{identifier}.{waits}" if waits else identifier


def run_of(workflow: str) -> str:
    return workflow.partition(".")[0]


def begin(connection: sa.Connection, workflow: str, attempt: str) -> Attempt | None:
    """Take the run over. Returns None if this workflow has no more to do."""
    identifier, _, waits = workflow.partition(".")
    # Two updates, because the first returns the attempt before this one, and locks the row.
    run = connection.execute(_BEGIN, {"run": identifier, "waited": int(waits or 0)}).first()
    if run is None:
        return None
    connection.execute(_UPDATE, {"run": identifier, "attempt": attempt})
    last, resumed = run.last_event, run.attempt is not None
    if last:
        last = add_events(connection, identifier, last, [Event("restart", {})])[-1].number
    messages, turn = from_json(run.asked), None
    if run.conversation_id is not None:
        position = conversations.position_held(connection, run.conversation_id, identifier) or 0
        turn = run.conversation_id, position
        messages = conversations.continued(conversations.history(connection, *turn), messages)
    return Attempt(
        id=attempt,
        run_id=identifier,
        caller=_caller_of(run),
        request_id=run.request_id,
        messages=messages,
        last_event=last,
        resumed=resumed,
        journal=steps.read(connection, identifier) if resumed else {},
        verdicts=approvals.verdicts(connection, identifier) if run.waits else {},
        turn=turn,
    )


def append(
    connection: sa.Connection, attempt: Attempt, after: int, events: list[Event]
) -> list[StoredEvent]:
    """Does nothing if it has committed before, or if the run is no longer this attempt's."""
    values = {"run": attempt.run_id, "mine": attempt.id, "after": after}
    if not connection.execute(_ADVANCE, values | {"last_event": after + len(events)}).rowcount:
        return []
    return _insert_events(connection, attempt.run_id, after, events)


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


def _hold(connection: sa.Connection, attempt: Attempt) -> bool:
    """Lock the run, if it is still open and still this attempt's."""
    return bool(connection.execute(_HOLD, {"run": attempt.run_id, "mine": attempt.id}).rowcount)


def finish(
    connection: sa.Connection,
    identifier: str,
    attempt: str | None,
    ending: Problem | dict[str, Any],
    replies: list[Message] | None = None,
) -> tuple[str, list[StoredEvent]] | None:
    """Returns its status and last event, unless another ending came first.

    With no `attempt`, it ends the run whoever has it.
    """
    status = "succeeded"
    if isinstance(ending, Problem):
        status = "cancelled" if ending.code == "cancelled" else "failed"
    lock_conversation(connection, identifier)
    values = {"run": identifier, "status": status} | ({"mine": attempt} if attempt else {})
    if (run := connection.execute(_END_MINE if attempt else _END, values).first()) is None:
        return None
    added = _insert_events(connection, identifier, run.last_event - 1, [_last(ending, run)])
    steps.keep_only_effects(connection, identifier)
    if run.waits:
        approvals.close(connection, identifier, "cancelled")
    if run.conversation_id is not None:
        conversations.end_turn(connection, run.conversation_id, identifier, replies)
    return status, added


def _last(ending: Problem | dict[str, Any], run: Any) -> Event:
    if isinstance(ending, Problem):
        return Event("error", ending.body(run.request_id))
    return Event("done", ending)


def lock_conversation(connection: sa.Connection, identifier: str) -> None:
    """The run's, if it has one. See `conversations.lock`."""
    connection.execute(_LOCK_CONVERSATION, {"run": identifier})


def cancel(connection: sa.Connection, owner: str, identifier: str) -> dict[str, Any]:
    require(connection, owner, identifier)
    finish(connection, identifier, None, Problem(409, "cancelled", "the run was cancelled"))
    return describe(connection, owner, identifier)


def requeue(connection: sa.Connection, workflow: str, enqueue: Enqueue) -> None:
    """Give the run a new workflow, if this one was its current one."""
    identifier, _, waits = workflow.partition(".")
    current = runs.update().where(r.id == identifier, r.waits == int(waits or 0), _ACTIVE)
    if connection.execute(current.values(waits=r.waits + 1)).rowcount:
        enqueue(connection, workflow_id(identifier, int(waits or 0) + 1), Backlog())


def forget_ended(connection: sa.Connection, older_than: float) -> int:
    """Delete some of the runs that started that many seconds ago, and count them."""
    first_kept = f"{max(0, int((time.time() - older_than) * 1e6)):014x}"
    some = sa.select(r.id).where(r.id < first_kept, ~_OPEN).order_by(r.id).limit(100)
    return connection.execute(
        runs.delete().where(r.id.in_(connection.scalars(some).all()))
    ).rowcount


def still_open(connection: sa.Connection, workflows: Collection[str]) -> dict[str, str | None]:
    """The workflows that have more to do, each with the attempt that has its run."""
    found = connection.execute(_STILL_OPEN, {"runs": [*map(run_of, workflows)]})
    current = {workflow_id(run.id, run.waits): run.attempt for run in found}
    return {workflow: current[workflow] for workflow in workflows if workflow in current}


def add_events(
    connection: sa.Connection, identifier: str, after: int, events: list[Event]
) -> list[StoredEvent]:
    connection.execute(_UPDATE, {"run": identifier, "last_event": after + len(events)})
    return _insert_events(connection, identifier, after, events)


def _insert_events(
    connection: sa.Connection, identifier: str, after: int, events: list[Event]
) -> list[StoredEvent]:
    added = [StoredEvent(n, name, dumps(data)) for n, (name, data) in enumerate(events, after + 1)]
    rows = [{"run_id": identifier, "number": n, "name": name, "data": d} for n, name, d in added]
    connection.execute(_ADD_EVENTS, rows)
    return added


# Every run uses these, and building a statement costs more than running it.
_THE_RUN, _MINE = r.id == sa.bindparam("run"), r.attempt == sa.bindparam("mine")
_OWN = r.owner == sa.bindparam("who")
_BACKLOG = sa.select(
    sa.func.count(),
    sa.func.count().filter(_OWN),
    sa.func.max(r.place).filter(_OWN),
    sa.func.coalesce(sa.func.min(r.place).filter(r.status == "queued"), sa.func.max(r.place)),
).where(_ACTIVE)
_ACCEPT, _ADD_EVENTS = runs.insert(), run_events.insert()
_WEIGH = sa.select(r.owner, r.caller, r.asked, conversation_table.c.size)
_WEIGH = _WEIGH.outerjoin(conversation_table).where(_THE_RUN)
_UPDATE = runs.update().where(_THE_RUN)
_BEGIN = (
    _UPDATE.where(r.waits == sa.bindparam("waited"), _ACTIVE)
    .values(status="running")
    .returning(runs)
)
_HOLD = _UPDATE.where(_OPEN, _MINE).values(attempt=r.attempt)
_ADVANCE = _UPDATE.where(_OPEN, _MINE, r.last_event == sa.bindparam("after"))
_END = (
    _UPDATE.where(_OPEN)
    .values(last_event=r.last_event + 1)
    .returning(r.last_event, r.request_id, r.waits, r.conversation_id)
)
_END_MINE = _END.where(_MINE)
_LOCK_CONVERSATION = conversations.locking(
    sa.select(r.conversation_id).where(_THE_RUN).scalar_subquery()
)
_STILL_OPEN = sa.select(r.id, r.waits, r.attempt).where(
    r.id.in_(sa.bindparam("runs", expanding=True)), _ACTIVE
)
