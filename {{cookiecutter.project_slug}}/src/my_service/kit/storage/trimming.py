"""Send a model as many of a conversation's latest turns as fit. What is stored stays whole."""

from collections.abc import Awaitable
from dataclasses import dataclass, replace
from itertools import pairwise

from ..agent.contract import Message, Step, Turn
from ..agent.errand import AskModel
from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem

_CHARS_FOR_A_FILE = 4000  # An image costs far fewer tokens than its base64 would.


@dataclass
class Trimmer:
    """For one turn. Only the model knows what fits, so `room` is halved each time it refuses."""

    room: int
    """In characters."""
    left_out: int = 0
    """How many of the oldest messages."""

    async def ask(self, ask_model: AskModel, turn: Turn, emit: Emit[Event]) -> Step:
        system = [each for each in turn.messages if each["role"] == "system"]
        rest = [each for each in turn.messages if each["role"] != "system"]
        starts, has_emitted = _turn_starts(rest), False

        def note(event: Event) -> Awaitable[None]:
            nonlocal has_emitted
            has_emitted = True
            return emit(event)

        while True:
            start, size = self._fitting(rest, starts)
            try:
                fitted = replace(turn, messages=system + rest[start:]) if start else turn
                step = await ask_model(fitted, note)
                break
            except Problem as problem:
                if problem.code != "context_too_long" or has_emitted or start == starts[-1]:
                    raise
                self.room = size // 2
        if start > self.left_out:
            self.left_out = start
            await emit(Event("trimmed", {"messages": start}))
        return step

    def _fitting(self, messages: list[Message], starts: list[int]) -> tuple[int, int]:
        """Where the longest ending that fits starts, and its size. The last turn always stays."""
        kept, size = starts[-1], sum(map(_size, messages[starts[-1] :]))
        for start in reversed(starts[:-1]):
            more = sum(map(_size, messages[start:kept]))
            if size + more > self.room:
                break
            kept, size = start, size + more
        return kept, size


def _turn_starts(messages: list[Message]) -> list[int]:
    """A turn starts with the question after an answer, so no call is parted from its result."""
    return [0] + [
        place
        for place, (before, message) in enumerate(pairwise(messages), 1)
        if (before["role"], message["role"]) == ("assistant", "user")
        and not before.get("tool_calls")
    ]


def _size(message: Message) -> int:
    size = 1 + sum(len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    if isinstance(content := message.get("content") or "", str):
        return size + len(content)
    return size + sum(
        len(part["text"]) if "text" in part else _CHARS_FOR_A_FILE for part in content
    )
