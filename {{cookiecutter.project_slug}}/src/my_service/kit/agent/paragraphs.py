"""Keep the model's text before a tool call apart from its text after it."""

from collections.abc import Awaitable

from anyio.lowlevel import checkpoint_if_cancelled

from ..concurrency.streams import Emit
from ..events import Event


class Paragraphs:
    """Use it as `emit`. Clients join tokens as they are, so the break goes into the next one."""

    def __init__(self, emit: Emit[Event]) -> None:
        self._emit = emit
        self._last: dict[str, str] = {}
        self._needs_break: set[str] = set()

    # Not `async`: this runs for every token, and a coroutine would cost more than the work.
    def __call__(self, event: Event) -> Awaitable[None]:
        name = event.name
        if name == "state":  # It is for the history, and this is the last stop before the client.
            return checkpoint_if_cancelled()
        if name == "tool_call":
            self._needs_break = {kind for kind, text in self._last.items() if text[-1] != "\n"}
        elif name in ("token", "reasoning") and (text := event.data["text"]):
            self._last[name] = text
            if name in self._needs_break:
                self._needs_break.remove(name)
                if text[0] != "\n":
                    event = Event(name, {**event.data, "text": f"\n\n{text}"})
        return self._emit(event)
