"""The part of OpenAI's chat request that this agent can honour. The rest is refused by name."""

from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from .contract import Turn
from .messages import EXAMPLE, Messages, NoNulls, Object, StrictBody, Text, ignoring_the_rest

Number = Annotated[float, Field(allow_inf_nan=False)]


@ignoring_the_rest
class Function(TypedDict):
    name: Annotated[str, Field(min_length=1)]
    description: NotRequired[Text]
    parameters: NotRequired[Object]
    strict: NotRequired[bool]


@ignoring_the_rest
class Tool(TypedDict):
    type: Literal["function"]
    function: Annotated[Function, NoNulls]


@ignoring_the_rest
class Schema(TypedDict, total=False):
    name: Text
    description: Text
    schema: Object
    strict: bool


@ignoring_the_rest
class Format(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[Annotated[Schema, NoNulls]]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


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
    verbosity: Text | None = None
    logit_bias: Annotated[dict[Text, Number], Field(max_length=1024)] | None = None
    response_format: Annotated[Format, NoNulls] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class CompletionRequest(Sampling):
    messages: Messages
    tools: Annotated[list[Tool], Field(max_length=1024, fail_fast=True)] = Field([])
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Accepted only with the value that changes nothing.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    # No effect on the result. There is one agent, whatever the client calls it.
    model: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    prediction: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None

    model_config = ConfigDict(json_schema_extra=EXAMPLE)

    @model_validator(mode="after")
    def _chooses_a_tool_that_it_has(self) -> Self:
        names = {tool["function"]["name"] for tool in self.tools}
        if isinstance(self.tool_choice, dict) and self.tool_choice["function"]["name"] not in names:
            raise ValueError("tool_choice names a tool that is not in `tools`")
        return self

    def turn(self) -> Turn:
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        options = {name: each for name, each in options.items() if each not in (None, {}, [])}
        return Turn([*map(dict, self.messages)], options, [*map(dict, self.tools)])
