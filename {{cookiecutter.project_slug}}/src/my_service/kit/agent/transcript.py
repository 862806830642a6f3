"""Turn an agent's events back into the messages that its next model call needs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio

from ..concurrency.streams import Emit
from ..events import Event
from .contract import STATE, Message, Step, ToolCall, Usage
from .journal import Effect

EMPTY_ANSWER = "(The answer was empty.)"  # Some servers refuse a history with an empty message.
_INTERRUPTED = "Error: stopped, because the turn was interrupted"


@dataclass
class _Step:
    text: list[str] = field(default_factory=list)
    calls: dict[str, ToolCall] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)
    effects: dict[str, Effect] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def result_of(self, identifier: str) -> str:
        effect = self.effects.get(identifier)
        return self.results.get(identifier, effect.result.content if effect else _INTERRUPTED)

    def messages(self) -> list[Message]:
        calls = list(self.calls.values())
        asked = Step("".join(self.text), calls, "", Usage(), self.state).as_message()
        return [asked, *(call.answered_by(self.result_of(call.id)) for call in calls)]


class Transcript:
    """Use it as `emit`. It passes each event on."""

    def __init__(self, emit: Emit[Event]) -> None:
        self._emit = emit
        self._steps = [_Step()]
        self._saving = anyio.Lock()

    # Not `async`: this runs for every token, and a coroutine would cost more than the work.
    def __call__(self, event: Event) -> Awaitable[None]:
        if event.name == "token":
            self._open_step().text.append(event.data["text"])
        elif event.name == "state":
            self._open_step().state = event.data
        elif event.name == "tool_call":
            self._open_step().calls[event.data["id"]] = ToolCall(**event.data)
        elif event.name == "tool_result":
            asking = (step for step in reversed(self._steps) if event.data["id"] in step.calls)
            if step := next(asking, None):
                step.results[event.data["id"]] = event.data["content"]
        return self._emit(event)

    def replies(self) -> list[Message]:
        """For a turn that has ended with an answer."""
        step = self._open_step()
        answer = {"role": "assistant", "content": "".join(step.text) or EMPTY_ANSWER}
        return [*self.so_far(), {**answer, STATE: step.state} if step.state else answer]

    def up_to_the_clients_calls(self) -> list[Message]:
        """For a turn that has ended with calls for its client to run. Those have no result yet."""
        *earlier, last = self._steps
        asked, *results = last.messages()
        answered = [each for each in results if each["tool_call_id"] in last.results]
        return [*(each for step in earlier for each in step.messages()), asked, *answered]

    def so_far(self) -> list[Message]:
        """The steps in which a tool ran. Every call in them has a result, as models require."""
        started = (step for step in self._steps if step.results or step.effects)
        return [message for step in started for message in step.messages()]

    @asynccontextmanager
    async def saving(
        self, save: Callable[[list[Message], bool], Awaitable[object]], effect: Effect
    ) -> AsyncIterator[None]:
        """A journal's watcher: `save(replies, has_run)` before the effect starts, and after it.

        The end of the turn would be too late, because a crash or a cancellation may come first.
        """
        step = self._open_step()
        step.calls.setdefault(effect.call.id, effect.call)  # Another loop may not emit its calls.
        step.effects[effect.call.id] = effect
        async with self._saving:
            await save(self.so_far(), False)
        yield
        step.results[effect.call.id] = effect.result.content
        async with self._saving:
            await save(self.so_far(), True)

    def _open_step(self) -> _Step:
        step = self._steps[-1]
        if step.calls and step.calls.keys() <= step.results.keys():
            self._steps.append(_Step())
        return self._steps[-1]


def with_earlier_calls(earlier: list[Message], replies: list[Message]) -> list[Message]:
    """A restarted run may take another path. What it had done before must stay on record."""

    def calls_in(message: Message) -> set[tuple[str, str]]:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        return {(function["name"], function["arguments"]) for function in functions}

    made_again = {call for message in replies for call in calls_in(message)}
    kept, keeping = [], False
    for message in earlier:
        if message["role"] == "assistant":  # The results that follow it go where it goes.
            keeping = not calls_in(message) <= made_again
        if keeping:
            kept.append(message)
    return kept + replies
