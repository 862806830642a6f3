"""`POST /v1/chat`: the agent's events as they are, or gathered into one reply."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator, with_config
from pydantic.functional_validators import AfterValidator  # [storage]
from typing_extensions import TypedDict

from ..concurrency.streams import Emit
from ..events import Event
from ..telemetry import metrics
from ..web.exchange import exchange_of
from ..web.route_rules import route_rules
from ..web.sse import OPENAPI_STREAM, EventStream
from .contract import Agent, Ending, Turn, Usage
from .paragraphs import Paragraphs
from .repeats import Repeats

router = APIRouter(tags=["agent"])

# The constraint makes pydantic refuse a lone surrogate, which could not be sent on as JSON.
Text = Annotated[str, Field(min_length=0)]
# [storage:start]
# Text that cannot be an id becomes one that matches nothing, and so never reaches the database.
Id = Annotated[str, AfterValidator(lambda text: text if text.isascii() and text.isalnum() else "-")]
# [storage:end]


def _few_fields(value: object) -> object:
    """pydantic makes an error for each unknown field, and a body can hold a million of them."""
    if isinstance(value, dict) and len(value) > 64:
        raise ValueError("has too many fields")
    return value


FewFields = BeforeValidator(_few_fields)


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    _check_size = model_validator(mode="before")(_few_fields)


@with_config(extra="forbid")
class ChatMessage(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: Text


class ChatRequest(StrictBody):
    messages: Annotated[
        list[Annotated[ChatMessage, FewFields]], Field(min_length=1, fail_fast=True)
    ]
    stream: bool = False
    conversation_id: Id | None = None  # [storage]


class Answer(BaseModel):
    text: str
    finish_reason: str
    usage: Usage


@router.post("/v1/chat", response_model=Answer, responses=OPENAPI_STREAM)
@route_rules(cancel_on_disconnect=True)
async def chat(body: ChatRequest, request: Request) -> Answer | EventStream:
    """With `stream`: `token`, `reasoning`, `tool_call`, `tool_result`, then `done` or `error`."""
    agent: Agent = request.app.state.agent
    belongs_to: str | None = None
    # [storage:start]
    if (belongs_to := body.conversation_id) is not None:
        owner = exchange_of(request.scope).caller
        agent = request.app.state.storage.turns.continuing(agent, owner, belongs_to)
    # [storage:end]
    turn = Turn([dict(message) for message in body.messages])
    produce = partial(run_turn, agent, turn, request, belongs_to)
    return EventStream(produce) if body.stream else await gather_turn(produce)


async def run_turn(
    agent: Agent, turn: Turn, request: Request, belongs_to: str | None, emit: Emit[Event]
) -> Ending:
    exchange, waiting = exchange_of(request.scope), True
    repeats: Repeats = request.app.state.repeats

    async def time_first_token(event: Event) -> None:
        nonlocal waiting
        if waiting and event.name == "token":
            waiting = False
            metrics.first_token.observe(anyio.current_time() - exchange.began)
        await emit(event)

    async with repeats.attempt(exchange, turn, belongs_to):
        return await agent(turn, Paragraphs(time_first_token))


async def gather_turn(produce: Callable[[Emit[Event]], Awaitable[Ending]]) -> Answer:
    tokens: list[str] = []

    async def keep_tokens(event: Event) -> None:
        if event.name == "token":
            tokens.append(event.data["text"])

    ending = await produce(keep_tokens)
    return Answer(text="".join(tokens), finish_reason=ending.finish_reason, usage=ending.usage)
