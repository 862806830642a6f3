"""All that the routes know about an agent: one async function from a turn to events.

Events are `token` and `reasoning` (`{"text"}`), `tool_call` (`{"id", "name", "arguments"}`)
and `tool_result` (`{"id", "name", "outcome", "content"}`).
"""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from ..concurrency.streams import Emit
from ..events import Event

Message = dict[str, Any]
"""A chat message in OpenAI's format."""
Outcome = Literal["done", "failed", "timed_out", "unknown"]


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """Sampling parameters, under OpenAI's names."""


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

    def answered_by(self, content: str) -> Message:
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Step:
    """One whole reply of the model."""

    text: str
    tool_calls: list[ToolCall]
    finish_reason: str
    usage: Usage

    def as_message(self) -> Message:
        calls = [
            {
                "id": call.id,
                "type": "function",
                # Some servers refuse a history that holds arguments which they cannot parse.
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if is_json(call.arguments) else "{}",
                },
            }
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text, "tool_calls": calls}


def is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


Agent = Callable[[Turn, Emit[Event]], Awaitable[Ending]]
"""Emits the events of one turn. Budgets, departures and shutdown work by cancelling it."""
