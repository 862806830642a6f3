"""The part of OpenAI's chat request that this agent can honour. The rest is refused by name."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field, with_config
from typing_extensions import TypedDict

from .contract import Message, Turn
from .routes import FewFields, StrictBody, Text

Number = Annotated[float, Field(allow_inf_nan=False)]


class TextPart(TypedDict):
    type: Literal["text"]
    text: Text


@with_config(extra="forbid")
class OpenAIMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | Annotated[list[TextPart], Field(fail_fast=True)]
    name: NotRequired[Text | None]
    # Fields that come along when a client sends one of our replies back as history.
    refusal: NotRequired[None]
    audio: NotRequired[None]
    function_call: NotRequired[None]
    tool_calls: NotRequired[Annotated[list[Any], Field(max_length=0)] | None]
    annotations: NotRequired[Any]
    parsed: NotRequired[Any]
    reasoning_content: NotRequired[Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextFormat(BaseModel):
    type: Literal["text"]


class Sampling(StrictBody):
    """Passed on to each model call."""

    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: Text | Annotated[list[Text], Field(max_length=16, fail_fast=True)] | None = None
    reasoning_effort: Text | None = None


class CompletionRequest(Sampling):
    messages: Annotated[
        list[Annotated[OpenAIMessage, FewFields]], Field(min_length=1, fail_fast=True)
    ]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Accepted only with the value that changes nothing. The agent brings its own tools.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: TextFormat | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    tool_choice: Literal["auto"] | None = None
    parallel_tool_calls: Literal[True] | None = None
    store: Literal[False] | None = None
    # No effect on the result. There is one agent, whatever the client calls it.
    model: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None

    def turn(self) -> Turn:
        options = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return Turn([_plain(message) for message in self.messages], options)


def _plain(message: OpenAIMessage) -> Message:
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content)
    plain = {"role": "system" if role == "developer" else role, "content": content}
    if name := message.get("name"):
        plain["name"] = name
    return plain
