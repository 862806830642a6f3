"""Durable runs on pydantic-ai's DBOS integration, with their tokens in a DBOS stream."""

import os
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic_ai import Agent, AgentStreamEvent, RunContext
from pydantic_ai.durable_exec.dbos import DBOSDurability

from .clients import search
from .common import Chat, create_app, sse
from .pydantic_agent import model, text_of

WRITE_EVERY = 0.05  # As in the template. A commit for each token would cost many times as much.

DBOS(config={"name": "rival", "system_database_url": os.environ["APP_DATABASE_URL"]})


async def store(context: RunContext[object], events: AsyncIterable[AgentStreamEvent]) -> None:
    text, due = "", 0.0
    async for event in events:
        if (text := text + text_of(event)) and time.monotonic() > due:
            await DBOS.write_stream_async("tokens", text)
            text, due = "", time.monotonic() + WRITE_EVERY
    if text:
        await DBOS.write_stream_async("tokens", text)


agent = Agent(
    model,
    name="rival",
    tools=[DBOS.step()(search)],
    capabilities=[DBOSDurability(event_stream_handler=store)],
)


@DBOS.workflow()
async def run(question: str) -> None:
    await agent.run(question)
    await DBOS.close_stream_async("tokens")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    DBOS.launch()
    await DBOS.register_queue_async("runs", worker_concurrency=32, polling_interval_sec=0.5)
    yield


app = create_app(lifespan)


@app.post("/v1/runs", status_code=202)
async def start_run(body: Chat) -> dict[str, str]:
    handle = await DBOS.enqueue_workflow_async("runs", run, body.messages[-1]["content"])
    DBOS.wake_queue("runs")
    return {"id": handle.workflow_id}


@app.get("/v1/runs/{identifier}/events")
async def follow_run(identifier: str) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        async for text in DBOS.read_stream_async(identifier, "tokens", polling_interval_sec=0.1):
            yield sse("token", {"text": text})
        yield sse("done", {})

    return StreamingResponse(events(), media_type="text/event-stream")
