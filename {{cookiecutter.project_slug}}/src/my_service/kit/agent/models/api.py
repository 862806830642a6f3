"""What `Model` needs from each API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...concurrency.streams import Emit
from ...events import Event
from ..contract import STATE, Message, Step, wants_json

COPIES_OF_AN_ANSWER = 10
"""As it is read, parsed and recorded, and sent to the client as tokens and again as a message."""


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[dict[str, Any]]
    options: dict[str, Any]
    emit: Emit[Event]
    on_progress: Callable[[bool], None]
    """Call it before `emit` and whenever the reply grows, with whether there is text to emit."""

    def is_shown(self, event: Event) -> bool:
        """What the client has not seen does not rule out another attempt."""
        return event.name != "token" or not wants_json(self.options)

    def taken_ids(self) -> set[str]:
        return {each["tool_call_id"] for each in self.messages if "tool_call_id" in each}


class Answer(NamedTuple):
    step: Step
    cached_tokens: int
    reasoning_tokens: int


class Api(Protocol):
    @property
    def name(self) -> str:
        """The model's, on its server."""

    @property
    def provider(self) -> str:
        """For traces."""

    async def ask(self, question: Question) -> Answer:
        """Retries until it has emitted something. Raises `UpstreamError` or `CallTimeout`."""


def state_for(model: str, message: Message) -> dict[str, Any]:
    """What this model attached to the message. Another might refuse it."""
    state = message.get(STATE)
    return state if isinstance(state, dict) and state.get("model") == model else {}


def with_options(body: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Add APP_MODEL_OPTIONS to a body. A null removes a field. Otherwise the body's own wins."""
    merged = dict(body)
    # OpenAI's newer models refuse the old name, and refuse both together.
    if "max_completion_tokens" in options and "max_tokens" in merged:
        merged.setdefault("max_completion_tokens", merged.pop("max_tokens"))
    for name, value in options.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = with_options(merged[name], value)
        else:
            merged.setdefault(name, value)
    return merged
