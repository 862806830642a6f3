"""Fan-out on the HTTP client that BENCH_CLIENT names."""

import asyncio
import importlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from .common import POOL, SOURCES, create_app, sse

CLIENT = os.environ["BENCH_CLIENT"]
library = importlib.import_module(CLIENT)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    if CLIENT == "aiohttp":
        client = library.ClientSession(connector=library.TCPConnector(limit=POOL))
    else:
        limits = library.Limits(max_connections=POOL, max_keepalive_connections=POOL)
        client = library.AsyncClient(limits=limits, timeout=60)
    async with client as app.state.client:
        yield


app = create_app(lifespan)


async def ask(name: str, q: str) -> tuple[str, Any]:
    async with asyncio.timeout(60):
        response = await app.state.client.get(SOURCES[name], params={"q": q})
        response.raise_for_status()
        return name, await response.json() if CLIENT == "aiohttp" else response.json()


@app.get("/own/search")
@app.get("/v1/search")
async def search(q: str) -> dict[str, Any]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(name, q)) for name in SOURCES]
    return {"results": dict(task.result() for task in tasks), "errors": {}}


@app.get("/v1/search/stream")
async def search_stream(q: str) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        for answer in asyncio.as_completed([ask(name, q) for name in SOURCES]):
            name, result = await answer
            yield sse("result", {"source": name, "result": result})
        yield sse("done", {})

    return StreamingResponse(events(), media_type="text/event-stream")
