"""All that the routes know about an agent: one async function from a turn to events.

Events are `token` and `reasoning` (`{"text"}`), `tool_call` (`{"id", "name", "arguments"}`)
and `tool_result` (`{"id", "name", "outcome", "content"}`).
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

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


Agent = Callable[[Turn, Emit[Event]], Awaitable[Ending]]
"""Emits the events of one turn. Budgets, departures and shutdown work by cancelling it."""
