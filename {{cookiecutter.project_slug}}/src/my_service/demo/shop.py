"""A write for `demo` to show: charge a card, then record the order. Only `demo` serves it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request

from ..kit import Upstream, open_upstream
from .server import Call

PATH = "/payments"


def payments(call: Call) -> None:
    """Slow enough for a client to give up on."""
    call.pause(1)
    call.reply({"charged": True})


def create_router(practice_url: str) -> APIRouter:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Upstream]]:
        async with open_upstream("payments", practice_url + PATH) as provider:
            yield {"demo_payments": provider}

    router = APIRouter(prefix="/demo/orders", tags=["demo"], lifespan=lifespan)
    counts = {"charges": 0, "orders": 0}

    @router.post("", status_code=201)
    async def place_order(request: Request) -> dict[str, int]:
        """A POST, so it runs to its end even if its client leaves between the two steps."""
        provider: Upstream = request.state.demo_payments
        counts["charges"] += 1
        await provider.post_json("", {"cents": 500})
        counts["orders"] += 1
        return counts

    @router.get("")
    async def count_orders() -> dict[str, int]:
        return counts

    return router
