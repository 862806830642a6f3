"""`POST /v1/chat`: the agent's events as they are, or gathered into one reply."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import (
    Annotated,  # [storage]
    Any,
    TypeVar,
)

import anyio
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict
from pydantic.functional_validators import AfterValidator  # [storage]

from ..concurrency.streams import Emit
from ..events import Event
from ..runtime.lifespan import Runtime
from ..telemetry import metrics
from ..web.exchange import exchange_of
from ..web.openapi import OPENAPI_STREAM
from ..web.rules import route_rules
from ..web.sse import EventStream
from ..web.state import provided
from .contract import Agent, Ending, Message, Turn, Usage
from .errand import Errand
from .foreign import with_the_deadline
from .messages import EXAMPLE, Messages, StrictBody
from .paragraphs import Paragraphs
from .repeats import Repeats
from .shelf import MemoryShelf, Shelf
from .transcript import Transcript

T = TypeVar("T")

router = APIRouter(tags=["agent"])

# [storage:start]
# Text that cannot be an id becomes one that matches nothing, and so never reaches the database.
Id = Annotated[str, AfterValidator(lambda text: text if text.isascii() and text.isalnum() else "-")]
# [storage:end]


class ChatRequest(StrictBody):
    messages: Messages
    stream: bool = False
    conversation_id: Id | None = None  # [storage]

    model_config = ConfigDict(json_schema_extra=EXAMPLE)


class Answer(BaseModel):
    text: str
    finish_reason: str
    usage: Usage
    messages: list[Message]
    """What the turn has added. To go on with its tool results, send them back in the history."""
    # [storage:start]
    trimmed: int = 0
    """How many of the conversation's oldest messages were not sent to the model."""
    # [storage:end]


class Chats:
    """What the chat routes serve. Pass it to `Runtime.provide`."""

    def __init__(
        self,
        agent: Agent,
        shelf: Shelf | None = None,
        continuing: Callable[[Agent, str, str], Agent] | None = None,  # [storage]
    ) -> None:
        self.agent, self.shelf = with_the_deadline(agent), shelf or MemoryShelf()
        self.repeats = Repeats(self.shelf)
        self._continuing = continuing  # [storage]

    def agent_for(self, caller: str, belongs_to: str | None) -> Agent:
        # [storage:start]
        if belongs_to is not None and self._continuing is not None:
            return self._continuing(self.agent, caller, belongs_to)
        # [storage:end]
        return self.agent


@router.post(
    "/v1/chat", response_model=Answer, response_model_exclude_unset=True, responses=OPENAPI_STREAM
)
@route_rules(cancel_on_disconnect=True)
async def chat(body: ChatRequest, request: Request) -> Answer | EventStream:
    """With `stream`: `token`, `tool_call`, `tool_result` and others, then `done` or `error`."""
    turn, belongs_to = Turn([dict(message) for message in body.messages]), None
    belongs_to = body.conversation_id  # [storage]

    async def produce(emit: Emit[Event]) -> dict[str, Any]:
        ending, transcript = await run_turn(turn, request, emit, belongs_to=belongs_to)
        return {**ending.summary(), "messages": transcript.replies()}

    if body.stream:
        return EventStream(produce)
    text, result = await gather_text(produce)
    return Answer(text=text, **result)


async def run_turn(
    turn: Turn,
    request: Request,
    emit: Emit[Event],
    *,
    belongs_to: str | None = None,
    in_doubt: bool = False,
) -> tuple[Ending, Transcript]:
    """With `in_doubt`, an earlier request may have run tools of which this one has no record."""
    chats, exchange, waiting = provided(request, Chats), exchange_of(request.scope), True
    agent = chats.agent_for(exchange.caller, belongs_to)

    def time_first_token(event: Event) -> Awaitable[None]:
        nonlocal waiting
        if waiting and event.name == "token":
            waiting = False
            metrics.first_token.observe(anyio.current_time() - exchange.began)
        return emit(event)

    transcript = Transcript(Paragraphs(time_first_token))
    max_tokens = provided(request, Runtime).settings.max_turn_tokens
    errand = Errand(exchange.caller, transcript, max_tokens)
    async with chats.repeats.attempt(exchange, turn, belongs_to, in_doubt=in_doubt):
        return await errand.run(partial(agent, turn, transcript)), transcript


async def gather_text(produce: Callable[[Emit[Event]], Awaitable[T]]) -> tuple[str, T]:
    tokens: list[str] = []

    async def keep_tokens(event: Event) -> None:
        if event.name == "token":
            tokens.append(event.data["text"])

    result = await produce(keep_tokens)
    return "".join(tokens), result
