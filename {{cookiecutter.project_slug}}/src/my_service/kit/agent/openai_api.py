"""The same agent for OpenAI clients: a second encoding of the same events."""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic_core import to_json

from ..concurrency.streams import Emit, Producer
from ..events import Event
from ..problems import ProblemBody
from ..web.access import get_caller
from ..web.openapi import OPENAPI_STREAM
from ..web.rules import route_rules
from ..web.sse import EventStream
from ..web.state import provided
from .contract import Ending, Turn
from .handover import hand_over, take_back
from .openai_request import CompletionRequest
from .routes import Chats, gather_text, run_turn

router = APIRouter(tags=["openai"])

_FIELDS = {"token": "content", "reasoning": "reasoning_content"}


def _with_error(problem: ProblemBody) -> dict[str, Any]:
    """The problem, and the `error` object that OpenAI clients read."""
    error = {"message": problem.detail, "type": problem.code, "code": problem.code}
    return {**problem.model_dump(), "error": error}


PROBLEM_FORMATS = dict.fromkeys(["/v1/models", "/v1/chat/completions"], _with_error)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await model(request, request.app.title)]}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    """There is one agent, and it answers to any name."""
    return {"id": name, "object": "model", "created": 0, "owned_by": request.app.title}


@router.post("/v1/chat/completions", response_model=dict[str, Any], responses=OPENAPI_STREAM)
@route_rules(cancel_on_disconnect=True)
async def completions(body: CompletionRequest, request: Request) -> dict[str, Any] | EventStream:
    produce = partial(_complete, body.turn(), request)
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return ChunkStream(produce, request.app.title, with_usage=with_usage)
    text, ending = await gather_text(produce)
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if ending.client_calls:
        calls = [call.as_written() for call in ending.client_calls]
        message |= {"content": text or None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": ending.finish_reason}
    envelope = _envelope("chat.completion", request.app.title)
    return {**envelope, "choices": [choice], "usage": ending.usage}


async def _complete(turn: Turn, request: Request, emit: Emit[Event]) -> Ending:
    shelf, caller = provided(request, Chats).shelf, await get_caller(request)
    messages, in_doubt = await take_back(shelf, caller, turn.messages)
    turn = replace(turn, messages=messages)
    ending, transcript = await run_turn(turn, request, emit, in_doubt=in_doubt)
    if not ending.client_calls:
        return ending
    so_far = transcript.up_to_the_clients_calls()
    calls = await hand_over(shelf, caller, so_far, ending.client_calls)
    return replace(ending, client_calls=tuple(calls))


def _envelope(kind: str, name: str) -> dict[str, Any]:
    identifier = f"chatcmpl-{os.urandom(12).hex()}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": name}


class ChunkStream(EventStream):
    def __init__(self, produce: Producer[Event], name: str, *, with_usage: bool) -> None:
        super().__init__(produce)
        self._with_usage = with_usage
        self._opening = b"data: " + to_json(_envelope("chat.completion.chunk", name))[:-1]
        self._role = {"role": "assistant"}

    def encode(self, event: Event) -> bytes:
        # Our own tools' events are left out: a client would take them as calls for it to run.
        field = _FIELDS.get(event.name)
        return self._chunk({field: event.data["text"]}, None) if field else b""

    def encode_done(self, result: Ending) -> bytes:
        calls = [{"index": n, **call.as_written()} for n, call in enumerate(result.client_calls)]
        data = self._chunk({"tool_calls": calls}, None) if calls else b""
        data += self._chunk({}, result.finish_reason)
        if self._with_usage:
            data += b'%b,"choices":[],"usage":%b}\n\n' % (self._opening, to_json(result.usage))
        return data + b"data: [DONE]\n\n"

    def encode_error(self, problem: ProblemBody) -> bytes:
        return b"data: %b\n\n" % to_json(_with_error(problem))

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None) -> bytes:
        choice = {"index": 0, "delta": self._role | delta, "finish_reason": finish_reason}
        # Send the role in the first chunk only. The openai SDK joins the values of every chunk.
        self._role = {}
        return b'%b,"choices":[%b]}\n\n' % (self._opening, to_json(choice))
