"""Bring an attempt at a run to rest, once all that is left of it is waiting for a person."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import anyio

from ..agent.contract import ToolCall, ToolResult
from ..agent.errand import NOBODY_TO_ASK

_REFUSALS = {
    "approved": None,
    "refused": ToolResult("failed", "Error: not run, because the person refused it"),
    "expired": ToolResult("failed", "Error: not run, because the request for approval expired"),
}
_SETTLING = 0.05  # For the step's other calls to start, and for the last one's result to be sent.


class Pause:
    """An `Approver`. Run the agent inside `scope`. If that is cancelled, ask about `wanted`.

    A call that needs an answer just waits, so no loop or wrapper has an exception to swallow. The
    next attempt replays the journal up to that call, and finds its verdict.
    """

    def __init__(self, verdicts: Mapping[str, str]) -> None:
        self.scope = anyio.CancelScope()
        self.wanted: dict[str, ToolCall] = {}
        self.verdicts, self._calls = verdicts, 0

    @contextmanager
    def working(self) -> Iterator[None]:
        self._calls += 1
        self._review()
        try:
            yield
        finally:
            self._calls -= 1
            self._review()

    async def refusal(self, key: str, call: ToolCall, *, needed: bool) -> ToolResult | None:
        if key in self.verdicts:  # Also if a deploy has since taken the tool's mark off.
            return _REFUSALS[self.verdicts[key]]
        if not needed:
            return None
        # Otherwise a model that keeps asking would keep an abandoned run alive for ever.
        if "expired" not in self.verdicts.values():
            self.wanted[key] = call
            self._review()
            try:
                await anyio.sleep_forever()
            finally:
                if not self.scope.cancel_called:  # A wrapper has given up on the call.
                    del self.wanted[key]
        return NOBODY_TO_ASK

    def _review(self) -> None:
        only_waiting = self.wanted and len(self.wanted) == self._calls
        self.scope.deadline = anyio.current_time() + _SETTLING if only_waiting else math.inf
