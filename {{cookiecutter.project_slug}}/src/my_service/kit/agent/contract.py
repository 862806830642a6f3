"""All that the routes know about an agent: one async function from a turn to events.

Events are `token` and `reasoning` (`{"text"}`), `tool_call` (`{"id", "name", "arguments"}`)
and `tool_result` (`{"id", "name", "outcome", "content"}`). A `state` event holds a step's `state`,
for the history, and reaches no client. The kit adds others on the way, such as tools' `progress`.
"""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic_core import from_json

from ..concurrency.streams import Emit
from ..events import Event

Message = dict[str, Any]
"""A chat message in OpenAI's format."""
STATE = "provider_state"
"""The key in an assistant's message of what its provider attached to it, and wants back."""
Outcome = Literal["done", "failed", "timed_out", "unknown"]


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """Sampling parameters, `response_format` and `tool_choice`, under OpenAI's names."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The client's own, in OpenAI's format. A call to one ends the turn: see `Ending`."""

    def __post_init__(self) -> None:
        if ours := self.options.keys() & {"model", "messages", "stream", "stream_options", "tools"}:
            raise ValueError(
                f"a turn's options may not set {', '.join(sorted(ours))}. For another model, give "
                "a Loop another `ask_model`."
            )

    def after(self, *messages: Message) -> "Turn":
        """For the next step. A `tool_choice` that forced a call at every step would never end."""
        options = dict(self.options)
        if options.get("tool_choice") != "none":
            options.pop("tool_choice", None)
        return Turn([*self.messages, *messages], options, self.tools)

    @property
    def client_tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.tools}


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.total_tokens + other.total_tokens,
        )


@dataclass(frozen=True)
class Ending:
    finish_reason: str = "stop"
    usage: Usage = Usage()
    client_calls: tuple["ToolCall", ...] = ()
    """For the client to run. Each has had its `tool_call` event, and has no result."""
    trimmed: int = 0
    """How many of the history's oldest messages were not sent to the model."""

    def summary(self) -> dict[str, Any]:
        summary = {"finish_reason": self.finish_reason, "usage": vars(self.usage)}
        return {**summary, "trimmed": self.trimmed} if self.trimmed else summary


@dataclass(frozen=True)
class ToolResult:
    outcome: Outcome
    content: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    idempotency_key: str = field(default_factory=lambda: os.urandom(16).hex())

    def as_event(self) -> dict[str, str]:
        return {"id": self.id, "name": self.name, "arguments": self.arguments}

    def as_written(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}

    def for_a_message(self) -> dict[str, Any]:
        # Some servers refuse a history that holds arguments which they cannot parse.
        return (self if is_json(self.arguments) else replace(self, arguments="{}")).as_written()

    def answered_by(self, content: str) -> Message:
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Step:
    """One whole reply of the model."""

    text: str
    tool_calls: list[ToolCall]
    finish_reason: str
    usage: Usage
    state: dict[str, Any] = field(default_factory=dict)

    def as_message(self) -> Message:
        calls = [call.for_a_message() for call in self.tool_calls]
        message = {"role": "assistant", "content": self.text, "tool_calls": calls}
        return {**message, STATE: self.state} if self.state else message


def wants_json(options: dict[str, Any]) -> bool:
    """Its text is then held back: "Let me look that up" before a tool call would spoil it."""
    return bool(options.get("response_format", {}).get("type", "text") != "text")


def is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


def as_object(text: str) -> dict[str, Any] | None:
    try:
        value = from_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def unique_call_id(given: str, taken: set[str]) -> str:
    """Add it to `taken`. One that we make up has nine letters and digits, as Mistral demands."""
    chosen = given if given and given not in taken else os.urandom(5).hex()[:9]
    taken.add(chosen)
    return chosen


def text_of(message: Message) -> str:
    """Without any images or files."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


Agent = Callable[[Turn, Emit[Event]], Awaitable[Ending]]
"""Emits the events of one turn. Budgets, departures and shutdown work by cancelling it."""
