"""Cleanup for `demo` to show: a lock that is released after its client has left."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import httpx
from fastapi import APIRouter, FastAPI, Request

from ..kit import open_upstream
from .server import Call, Script


@asynccontextmanager
async def lock(server: httpx.AsyncClient) -> AsyncIterator[None]:
    """Written as client libraries write it, redis-py's for one: the release is a plain await."""
    await server.post("/take")
    try:
        yield
    finally:
        await server.post("/release")


def scripts() -> dict[str, Script]:
    """The lock server's side."""
    counts = {"taken": 0, "released": 0}

    def take(call: Call) -> None:
        counts["taken"] += 1
        call.reply(counts)

    def release(call: Call) -> None:
        counts["released"] += 1
        call.reply(counts)

    return {
        "/locks/take": take,
        "/locks/release": release,
        "/locks/count": lambda c: c.reply(counts),
    }


def create_router(practice_url: str) -> APIRouter:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, httpx.AsyncClient]]:
        async with open_upstream("locks", f"{practice_url}/locks") as server:
            yield {"demo_locks": server}

    router = APIRouter(prefix="/demo", tags=["demo"], lifespan=lifespan)

    @router.get("/report")
    async def slow_report(request: Request) -> None:
        """A GET, so it is cancelled when its client leaves. Its cleanup still gets to await."""
        async with lock(request.state.demo_locks):
            await anyio.sleep(60)

    @router.get("/locks")
    async def count_locks(request: Request) -> object:
        return (await request.state.demo_locks.get("/count")).json()

    return router
