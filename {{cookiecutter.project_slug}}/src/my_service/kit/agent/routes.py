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
from ..web.openapi import OPENAPI_STREAM
from ..web.rules import route_rules
from ..web.sse import EventStream
from ..web.state import provided
from .contract import Agent, Ending, Turn, Usage
from .foreign import stoppable
from .paragraphs import Paragraphs
from .repeats import Repeats
from .shelf import MemoryShelf, Shelf

router = APIRouter(tags=["agent"])

# With any constraint, pydantic refuses a string that holds a lone surrogate. Such a string could
# not be sent on to the model as JSON.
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


class Chats:
    """What the chat routes serve. Pass it to `Runtime.provide`."""

    def __init__(
        self,
        agent: Agent,
        shelf: Shelf | None = None,
        continuing: Callable[[Agent, str, str], Agent] | None = None,  # [storage]
    ) -> None:
        self.agent, self.repeats = stoppable(agent), Repeats(shelf or MemoryShelf())
        self._continuing = continuing  # [storage]

    def agent_for(self, caller: str, belongs_to: str | None) -> Agent:
        # [storage:start]
        if belongs_to is not None and self._continuing is not None:
            return self._continuing(self.agent, caller, belongs_to)
        # [storage:end]
        return self.agent


@router.post("/v1/chat", response_model=Answer, responses=OPENAPI_STREAM)
@route_rules(cancel_on_disconnect=True)
async def chat(body: ChatRequest, request: Request) -> Answer | EventStream:
    """With `stream`: `token`, `reasoning`, `tool_call`, `tool_result`, then `done` or `error`."""
    produce = partial(run_turn, Turn([dict(message) for message in body.messages]), request)
    produce = partial(produce, belongs_to=body.conversation_id)  # [storage]
    return EventStream(produce) if body.stream else await gather_turn(produce)


async def run_turn(
    turn: Turn, request: Request, emit: Emit[Event], *, belongs_to: str | None = None
) -> Ending:
    chats, exchange, waiting = provided(request, Chats), exchange_of(request.scope), True
    agent = chats.agent_for(exchange.caller, belongs_to)

    def time_first_token(event: Event) -> Awaitable[None]:
        nonlocal waiting
        if waiting and event.name == "token":
            waiting = False
            metrics.first_token.observe(anyio.current_time() - exchange.began)
        return emit(event)

    async with chats.repeats.attempt(exchange, turn, belongs_to):
        return await agent(turn, Paragraphs(time_first_token))


async def gather_turn(produce: Callable[[Emit[Event]], Awaitable[Ending]]) -> Answer:
    tokens: list[str] = []

    async def keep_tokens(event: Event) -> None:
        if event.name == "token":
            tokens.append(event.data["text"])

    ending = await produce(keep_tokens)
    return Answer(text="".join(tokens), finish_reason=ending.finish_reason, usage=ending.usage)
