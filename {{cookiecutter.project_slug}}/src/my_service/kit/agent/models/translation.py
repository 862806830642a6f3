"""Between our messages, which are in OpenAI's format, and pydantic-ai's. It needs the extra."""

from base64 import b64decode
from contextlib import suppress
from typing import Annotated, Any, cast

import pydantic_ai as ai
from pydantic import Field, TypeAdapter, ValidationError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from ...events import Event
from ...problems import Problem
from ..contract import Message
from .api import state_for

Part = ai.TextPart | ai.ThinkingPart | ai.ToolCallPart
PARTS = TypeAdapter(list[Annotated[Part, Field(discriminator="part_kind")]])

_RENAMED = {"stop": "stop_sequences", "max_completion_tokens": "max_tokens"}
_RENAMED |= {"reasoning_effort": "thinking"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_SAME = {"temperature", "top_p", "seed", "max_tokens", "parallel_tool_calls", "tool_choice"}
_SAME |= {"frequency_penalty", "presence_penalty", "logit_bias"}


def as_messages(messages: list[Message], model: str = "") -> list[ai.ModelMessage]:
    """`model` gets back the signatures that it attached. Raises a 422 for a part that is broken."""
    names: dict[str, str] = {}
    translated: list[ai.ModelMessage] = []
    for message in messages:
        role, content = message["role"], message.get("content")
        part: ai.ModelRequestPart
        if role == "assistant":
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
            translated.append(_response(message, state_for(model, message)))
            continue
        if role == "tool":
            identifier = message["tool_call_id"]
            part = ai.ToolReturnPart(names.get(identifier, "unknown"), content, identifier)
        elif role == "system":
            part = ai.SystemPromptPart(message["content"])
        else:
            parts = content if isinstance(content, str) else [*map(_content, message["content"])]
            part = ai.UserPromptPart(parts)
        if translated and isinstance(last := translated[-1], ai.ModelRequest):
            last.parts = [*last.parts, part]
        else:
            translated.append(ai.ModelRequest([part]))
    return translated


def _response(message: Message, state: dict[str, Any]) -> ai.ModelResponse:
    with suppress(ValidationError):  # It may have been through a client's hands.
        parts = PARTS.validate_python(state.get("parts"))
        return ai.ModelResponse(
            parts, model_name=state["model"], provider_name=state.get("provider")
        )
    plain: list[Part] = [ai.TextPart(message["content"])] if message.get("content") else []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        plain.append(ai.ToolCallPart(function["name"], function["arguments"], call["id"]))
    return ai.ModelResponse(plain)


def _content(part: dict[str, Any]) -> ai.UserContent:
    kind = part["type"]
    if kind == "text":
        return str(part["text"])
    source = part[kind].get("url") or part[kind].get("file_data") or ""
    if kind == "input_audio":
        media_type = "mpeg" if part[kind]["format"] == "mp3" else part[kind]["format"]
        source = f"data:audio/{media_type};base64,{part[kind]['data']}"
    if kind == "image_url" and source.startswith(("http://", "https://")):
        return ai.ImageUrl(source)
    about, _, data = source.partition(";base64,")
    with suppress(ValueError):
        if about.startswith("data:") and data:
            return ai.BinaryContent(b64decode(data), media_type=about[5:].partition(";")[0])
    raise Problem(422, "invalid_request", f"a part of type {kind} needs a base64 data: URL")


def as_settings(options: dict[str, Any]) -> ai.ModelSettings:
    """Raises a 422 for an option that would have no effect. See also `as_parameters`."""
    if unknown := options.keys() - _SAME - _RENAMED.keys() - {"response_format"}:
        raise Problem(422, "invalid_request", f"this model's API has no {', '.join(unknown)}")
    settings = {_RENAMED.get(name, name): each for name, each in options.items()}
    settings.pop("response_format", None)
    if isinstance(stop := settings.get("stop_sequences"), str):
        settings["stop_sequences"] = [stop]
    if isinstance(choice := settings.get("tool_choice"), dict):
        settings["tool_choice"] = [choice["function"]["name"]]
    if settings.get("thinking", "none") not in _EFFORTS:
        raise Problem(422, "invalid_request", f"reasoning_effort is one of {', '.join(_EFFORTS)}")
    if settings.get("thinking") == "none":
        settings["thinking"] = False
    return cast(ai.ModelSettings, settings)


def as_parameters(
    tools: list[dict[str, Any]], options: dict[str, Any], *, takes_a_schema: bool
) -> ModelRequestParameters:
    """A model whose API does not take a schema is given it in its prompt."""
    parameters = ModelRequestParameters(function_tools=[_tool(each["function"]) for each in tools])
    wanted = options.get("response_format", {"type": "text"})
    if wanted["type"] != "text":
        about = wanted.get("json_schema", {})
        schema = about.get("schema", {"type": "object"})
        parameters.output_mode = "native" if takes_a_schema and "schema" in about else "prompted"
        parameters.output_object = OutputObjectDefinition(
            schema, about.get("name"), about.get("description"), about.get("strict")
        )
    return parameters


def _tool(function: dict[str, Any]) -> ai.ToolDefinition:
    return ai.ToolDefinition(
        name=function["name"],
        description=function.get("description"),
        parameters_json_schema=function.get("parameters", {"type": "object", "properties": {}}),
        strict=function.get("strict"),
    )


def event_for(change: object) -> Event | None:
    """Our event for one of pydantic-ai's, if that holds any text."""
    match change:
        case ai.PartStartEvent(part=ai.TextPart(content=text)) if text:
            return Event("token", {"text": text})
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)) if text:
            return Event("token", {"text": text})
        case ai.PartStartEvent(part=ai.ThinkingPart(content=text)) if text:
            return Event("reasoning", {"text": text})
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=thought)) if thought:
            return Event("reasoning", {"text": thought})
    return None
