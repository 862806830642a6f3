"""Runs: turns that go on without their client."""

import hashlib
from typing import Annotated, Literal, NamedTuple

import anyio
from fastapi import APIRouter, Header, Response
from pydantic import BaseModel

from ..agent.contract import Outcome, Usage
from ..agent.routes import ChatRequest, Id
from ..concurrency.drain import ShuttingDown
from ..concurrency.streams import Emit
from ..context import request_id
from ..events import Event
from ..problems import ProblemBody
from ..web.openapi import OPENAPI_STREAM
from ..web.sse import EventStream
from . import runs
from .dependencies import Owner, Store

router = APIRouter(prefix="/v1/runs", tags=["runs"])

_QUICKEST_POLL, _SLOWEST_POLL = 0.05, 0.5


class ToolEffect(BaseModel):
    id: str
    name: str
    arguments: str
    outcome: Outcome
    content: str


class Run(BaseModel):
    id: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    text: str
    finish_reason: str | None = None
    usage: Usage | None = None
    error: ProblemBody | None = None
    effects: list[ToolEffect] = []
    """Each call of a tool that is not repeatable. Until it ends, its outcome is `unknown`."""


@router.post("", status_code=202)
async def start_run(
    store: Store,
    owner: Owner,
    body: ChatRequest,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=256)] = None,
) -> Run:
    """A 202 means that it is committed. After any other reply, repeat it with the same key."""
    order = runs.Order(
        owner=owner,
        conversation_id=body.conversation_id,
        messages=[dict(message) for message in body.messages],
        idempotency_key=idempotency_key and hashlib.sha256(idempotency_key.encode()).hexdigest(),
        request_id=request_id.get(),
    )
    limits = store.settings.max_runs, store.settings.max_body_bytes
    run = await store.database.run(runs.accept, order, store.engine.enqueue, *limits)
    store.engine.wake()
    return Run(**run)


@router.get("/{identifier}")
async def read_run(store: Store, owner: Owner, identifier: Id) -> Run:
    return Run(**await store.database.run(runs.describe, owner, identifier))


@router.delete("/{identifier}")
async def cancel_run(store: Store, owner: Owner, identifier: Id) -> Run:
    """A run that has already ended stays as it is."""
    return Run(**await store.database.run(runs.cancel, owner, identifier))


@router.get("/{identifier}/events", response_class=Response, responses=OPENAPI_STREAM)
async def follow_run(
    store: Store,
    owner: Owner,
    identifier: Id,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> EventStream:
    """After a `restart` event, drop what came before it: the answer is sent again."""

    async def produce(emit: Emit[Event]) -> Event:
        number, pause = last_event_id, _QUICKEST_POLL
        while True:
            rows = await store.database.run(runs.events_after, owner, identifier, number)
            for number, name, data in rows:
                event = Event(name, Stored(number, data))
                if name in ("done", "error"):
                    return event
                await emit(event)
            if not rows and identifier in store.runner.parked:
                raise ShuttingDown  # Waiting here would hold up the handover that it waits for.
            pause = _QUICKEST_POLL if rows else min(pause * 1.5, _SLOWEST_POLL)
            await anyio.sleep(pause)

    return RunEvents(produce)


class Stored(NamedTuple):
    number: int
    json: str


class RunEvents(EventStream):
    """The run's own events have ids. An `error` without one ends only this stream."""

    def encode(self, event: Event) -> bytes:
        if not isinstance(event.data, Stored):
            return super().encode(event)
        return f"id: {event.data.number}\nevent: {event.name}\ndata: {event.data.json}\n\n".encode()

    def encode_done(self, result: Event) -> bytes:
        return self.encode(result)
