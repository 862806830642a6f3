"""A write for `demo` to show: charge a card, then record the order. Only `demo` serves it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from ..kit.upstream.client import open_upstream
from .server import Call

PATH = "/payments"


def payments(call: Call) -> None:
    """Slow enough for a client to give up on."""
    call.pause(1)
    call.reply({"charged": True})


@asynccontextmanager
async def open_shop(practice_url: str, app: FastAPI) -> AsyncIterator[None]:
    router = APIRouter(prefix="/demo/orders", tags=["demo"])
    counts = {"charges": 0, "orders": 0}

    @router.post("", status_code=201)
    async def place_order() -> dict[str, int]:
        """A POST, so it runs to its end even if its client leaves between the two steps."""
        counts["charges"] += 1
        await provider.post_json("", {"cents": 500})
        counts["orders"] += 1
        return counts

    @router.get("")
    async def count_orders() -> dict[str, int]:
        return counts

    app.include_router(router)
    async with open_upstream("payments", practice_url + PATH) as provider:
        yield
