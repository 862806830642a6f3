"""The messages that clients send, which are in OpenAI's format on every route."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
    with_config,
)
from pydantic_core import to_json
from typing_extensions import TypedDict

from .contract import STATE, Message, text_of

# With any constraint, pydantic refuses a string that holds a lone surrogate. Such a string could
# not be sent on to the model as JSON.
Text = Annotated[str, Field(min_length=0)]


def _can_be_sent(value: dict[str, Any]) -> dict[str, Any]:
    try:
        to_json(value)
    except ValueError:
        raise ValueError("holds text that is not valid Unicode, or is nested too deeply") from None
    return value


Object = Annotated[dict[str, Any], AfterValidator(_can_be_sent)]


def _without_nulls(value: object) -> object:
    """Clients send null for any field that they do not use, and that means the same as no field."""
    if not isinstance(value, dict):
        return value
    if len(value) > 64:  # pydantic makes an error for each unknown one, and there may be a million.
        raise ValueError("has too many fields")
    return {name: each for name, each in value.items() if each is not None}


NoNulls = BeforeValidator(_without_nulls)
ignoring_the_rest = with_config(extra="ignore")
"""For the inner objects, to which SDKs add notes of their own, such as `index`."""


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    _drop_nulls = model_validator(mode="before")(_without_nulls)


@ignoring_the_rest
class TextPart(TypedDict):
    type: Literal["text"]
    text: Text


@ignoring_the_rest
class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: Text


@ignoring_the_rest
class Image(TypedDict):
    # Any other scheme might make a model server read its own disk.
    url: Annotated[str, Field(pattern="^(data:|https?://)")]
    detail: NotRequired[Text]


@ignoring_the_rest
class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: Annotated[Image, NoNulls]


@ignoring_the_rest
class File(TypedDict, total=False):
    file_data: Text
    file_id: Text
    filename: Text


@ignoring_the_rest
class FilePart(TypedDict):
    type: Literal["file"]
    file: Annotated[File, NoNulls]


@ignoring_the_rest
class Audio(TypedDict):
    data: Text
    format: Text


@ignoring_the_rest
class AudioPart(TypedDict):
    type: Literal["input_audio"]
    input_audio: Audio


Part = Annotated[
    TextPart | ImagePart | FilePart | AudioPart | RefusalPart, Field(discriminator="type")
]


@ignoring_the_rest
class Function(TypedDict):
    name: Text
    arguments: NotRequired[Text]


@ignoring_the_rest
class Call(TypedDict):
    id: Text
    function: Annotated[Function, NoNulls]


@with_config(extra="forbid")
class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[Text | Annotated[list[Part], Field(fail_fast=True)]]
    name: NotRequired[Text]
    tool_calls: NotRequired[Annotated[list[Call], Field(fail_fast=True)]]
    tool_call_id: NotRequired[Text]
    provider_state: NotRequired[Object]
    # Fields that come along when a client sends a reply back as history.
    refusal: NotRequired[Text]
    annotations: NotRequired[Any]
    cache_control: NotRequired[Any]
    parsed: NotRequired[Any]
    provider_specific_fields: NotRequired[Any]
    reasoning: NotRequired[Any]
    reasoning_content: NotRequired[Any]
    reasoning_details: NotRequired[Any]


def _plain(given: Any) -> Message:
    role, content = given["role"], given.get("content", given.get("refusal"))
    if content is None and role not in ("assistant", "tool"):
        raise ValueError("needs `content`")
    message: Message = {"role": "system" if role == "developer" else role, "content": content or ""}
    if isinstance(content, list):
        message["content"] = [_without_refusal(part) for part in content]
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = text_of(message)
        elif role != "user":
            raise ValueError("only a user's message can hold an image or a file")
    if role == "tool":
        if "tool_call_id" not in given:
            raise ValueError("needs `tool_call_id`")
        return {**message, "tool_call_id": given["tool_call_id"]}
    if given.get("name"):
        message["name"] = given["name"]
    if role == "assistant" and given.get("tool_calls"):
        message["tool_calls"] = [
            {**call, "type": "function", "function": {"arguments": "{}", **call["function"]}}
            for call in given["tool_calls"]
        ]
    if role == "assistant" and STATE in given:
        message[STATE] = given[STATE]
    return message


def _without_refusal(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": part["refusal"]} if part["type"] == "refusal" else part


Messages = Annotated[
    list[Annotated[ChatMessage, NoNulls, AfterValidator(_plain)]],
    Field(min_length=1, fail_fast=True),
]
EXAMPLE: dict[str, Any] = {"examples": [{"messages": [{"role": "user", "content": "Hi"}]}]}
"""What "Try it out" sends from /docs. One that is made up from the schema is refused."""
