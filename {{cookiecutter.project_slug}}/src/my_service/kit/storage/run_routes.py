"""Runs: turns that go on without their client."""

import hashlib
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from ..agent.contract import Outcome, Usage
from ..agent.messages import StrictBody
from ..agent.routes import ChatRequest, Id
from ..concurrency import memory
from ..concurrency.drain import ShuttingDown
from ..concurrency.streams import Emit
from ..context import request_id
from ..events import Event
from ..problems import ProblemBody
from ..web.access import Caller
from ..web.openapi import OPENAPI_STREAM
from ..web.sse import EventStream
from . import conversations, run_views, runs, waiting
from .dependencies import Owner, Store

router = APIRouter(prefix="/v1/runs", tags=["runs"])

Status = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]


class ToolEffect(BaseModel):
    id: str
    name: str
    arguments: str
    outcome: Outcome
    content: str


class Approval(BaseModel):
    id: str
    name: str
    arguments: str


class Verdict(StrictBody):
    approved: bool


class RunSummary(BaseModel):
    id: str
    status: Status
    conversation_id: str | None
    approvals: list[Approval] = []
    """The calls that a waiting run still needs an answer to."""


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None


class Run(RunSummary):
    text: str = ""
    trimmed: int = 0
    finish_reason: str | None = None
    usage: Usage | None = None
    error: ProblemBody | None = None
    effects: list[ToolEffect] = []
    """Each call of a tool that is not repeatable. Until it ends, its outcome is `unknown`."""


@router.post("", status_code=202)
async def start_run(
    store: Store,
    owner: Owner,
    caller: Caller,
    body: ChatRequest,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=256)] = None,
) -> Run:
    """A 202 means that it is committed. After any other reply, repeat it with the same key."""
    order = runs.Order(
        owner=owner,
        caller=caller,
        conversation_id=body.conversation_id,
        messages=[dict(message) for message in body.messages],
        idempotency_key=idempotency_key and hashlib.sha256(idempotency_key.encode()).hexdigest(),
        request_id=request_id.get(),
    )
    key_ids = store.key_ids.get(caller, []) if idempotency_key else []
    run = await store.database.run(
        runs.accept, order, store.engine.enqueue, store.settings, key_ids
    )
    store.engine.wake()
    return Run(**run)


@router.get("")
async def list_runs(
    store: Store,
    owner: Owner,
    status: Status | None = None,
    conversation_id: Id | None = None,
    cursor: Annotated[str | None, Query(pattern="^[0-9a-f]{32}$")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> RunPage:
    """Newest first. For the next page, pass `next` as `cursor`."""
    page = partial(run_views.page, status=status, conversation_id=conversation_id)
    rows = await store.database.run(page, owner, cursor, limit + 1)
    found = [RunSummary(**row) for row in rows[:limit]]
    return RunPage(runs=found, next=found[-1].id if len(rows) > limit else None)


@router.get("/{identifier}")
async def read_run(store: Store, owner: Owner, identifier: Id) -> Run:
    run = await store.database.run(run_views.describe, owner, identifier)
    memory.hold(4 * len(run["text"]))
    return Run(**run)


@router.delete("/{identifier}")
async def cancel_run(store: Store, owner: Owner, identifier: Id) -> Run:
    """A run that has already ended stays as it is."""
    return Run(**await store.database.run(runs.cancel, owner, identifier))


@router.post("/{identifier}/approvals/{call_id:path}")
async def answer_approval(
    store: Store, owner: Owner, identifier: Id, call_id: str, body: Verdict
) -> Run:
    """The first answer stands. The same one again changes nothing, and another is a 409."""
    answer = owner, identifier, call_id, body.approved
    run = await store.database.run(waiting.answer, *answer, store.engine.enqueue)
    store.engine.wake()
    return Run(**run)


@router.get(
    "/{identifier}/events",
    response_class=Response,
    responses=OPENAPI_STREAM | {204: {"description": "The run has ended, and no event is left"}},
)
async def follow_run(
    store: Store,
    owner: Owner,
    identifier: Id,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> Response:
    """After a `restart` event, drop what came before it: the answer is sent again.

    A client that has had the run's last event gets 204, which makes an `EventSource` stop.
    """
    run = await store.database.run(run_views.require, owner, identifier)
    if run.status not in run_views.OPEN_STATUSES and last_event_id >= run.last_event:
        return Response(status_code=204)

    async def produce(emit: Emit[Event]) -> Event:
        number, start = last_event_id, run_views.Progress(run.status, run.last_event)
        with store.watch.following(identifier, start) as followed:
            while (progress := followed.progress) is not None:
                changed, rows = followed.changed, []
                if progress.status not in run_views.OPEN_STATUSES:
                    number = min(number, progress.last_event - 1)
                if number < progress.last_event:
                    rows = await store.watch.events_after(followed, number)
                    memory.hold(3 * sum(len(row.json) for row in rows), "events")
                elif store.runner.is_stuck_here(identifier, progress.status):
                    raise ShuttingDown
                for row in rows:
                    if row.name in ("done", "error"):
                        return Event(row.name, row)
                    await emit(Event(row.name, row))
                    number = row.number
                memory.release("events")
                if not rows:
                    await changed.wait()
        raise conversations.not_found("run")

    return RunEvents(produce)


class RunEvents(EventStream):
    """The run's own events have ids. An `error` without one ends only this stream."""

    def encode(self, event: Event) -> bytes:
        if not isinstance(event.data, run_views.StoredEvent):
            return super().encode(event)
        return f"id: {event.data.number}\nevent: {event.name}\ndata: {event.data.json}\n\n".encode()

    def encode_done(self, result: Event) -> bytes:
        return self.encode(result)
