"""Ordinary FastAPI routes. The template and its rival serve the same ones."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, WebSocket
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

PIECE = b"x" * 100_000

router, uploads = APIRouter(prefix="/own"), APIRouter(prefix="/own")


class Line(BaseModel):
    product: str
    quantity: int


class Order(BaseModel):
    lines: list[Line]


@router.post("/orders")
async def place_order(order: Order) -> int:
    return sum(line.quantity for line in order.lines)


@router.get("/download")
async def download(size: int) -> StreamingResponse:
    async def pieces() -> AsyncIterator[bytes]:
        for _ in range(size // len(PIECE)):
            yield PIECE

    return StreamingResponse(pieces())


@router.websocket("/echo")
async def echo(websocket: WebSocket) -> None:
    await websocket.accept()
    async for text in websocket.iter_text():
        await websocket.send_text(text)


@uploads.post("/upload")
async def upload(request: Request) -> int:
    return sum([len(piece) async for piece in request.stream()])
