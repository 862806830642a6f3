"""Turn an agent's events back into the messages that its next model call needs."""

from ..agent.contract import Message, Usage
from ..agent.deltas import Step, ToolCall
from ..concurrency.streams import Emit
from ..web.sse import Event


class Transcript:
    """Use it as `emit`. It passes each event on."""

    def __init__(self, emit: Emit[Event]) -> None:
        self._emit = emit
        self._messages: list[Message] = []
        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        self._results: dict[str, str] = {}

    async def __call__(self, event: Event) -> None:
        if event.name == "token":
            self._text.append(event.data["text"])
        elif event.name == "tool_call":
            self._calls.append(ToolCall(**event.data))
        elif event.name == "tool_result":
            self._results[event.data["id"]] = event.data["content"]
            if len(self._results) == len(self._calls):
                self._end_step()
        await self._emit(event)

    def replies(self) -> list[Message]:
        return [*self._messages, {"role": "assistant", "content": "".join(self._text)}]

    def _end_step(self) -> None:
        self._messages.append(Step("".join(self._text), self._calls, "", Usage()).as_message())
        self._messages += [call.answered_by(self._results[call.id]) for call in self._calls]
        self._text, self._calls, self._results = [], [], {}
