"""What holds for a whole turn: who asked, what it may spend, and who can approve its calls.

It travels in a context variable, so it reaches tools, wrappers and agents that are used as tools.
"""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Protocol

import anyio

from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem
from .contract import Ending, Step, ToolCall, ToolResult, Turn, Usage
from .journal import OutsideATurn, current_journal

AgentCall = Callable[[], Awaitable[Ending]]
AskModel = Callable[[Turn, Emit[Event]], Awaitable[Step]]

NOBODY_TO_ASK = ToolResult(
    "failed", "Error: not run. It needs a person's approval, and nobody can be asked here."
)
_PROGRESS_CHARS = 1000
_PROGRESS_WAIT = 0.1


class Approver(Protocol):
    verdicts: Mapping[str, str]
    """By each call's key in the journal."""

    def working(self) -> AbstractContextManager[object]:
        """Around each tool call."""

    async def refusal(self, key: str, call: ToolCall, *, needed: bool) -> ToolResult | None:
        """None if the call may run. Until a person has answered, it does not return."""


class Trimmer(Protocol):
    left_out: int

    async def ask(self, ask_model: AskModel, turn: Turn, emit: Emit[Event]) -> Step:
        """With as much of the history as fits."""


_current: ContextVar["Errand | None"] = ContextVar("errand", default=None)
# The turn's own tool call that is running. Calls by an agent inside it do not replace it.
_outermost: ContextVar[ToolCall | None] = ContextVar("outermost", default=None)


def is_in_a_turn() -> bool:
    return _current.get() is not None


def current_errand() -> "Errand":
    if (errand := _current.get()) is None:
        raise OutsideATurn
    return errand


@dataclass
class Errand:
    caller: str = ""
    emit: Emit[Event] | None = None
    max_tokens: float = math.inf
    approver: Approver | None = None
    trimmer: Trimmer | None = None
    spent: Usage = field(default_factory=Usage)

    async def run(self, agent: AgentCall) -> Ending:
        """Call it with the turn's journal active. What earlier attempts spent still counts."""
        self.spent, token = current_journal().usage(), _current.set(self)
        try:
            ending = await agent()
        finally:
            _current.reset(token)
        usage = max(ending.usage, self.spent, key=lambda each: each.total_tokens)
        return replace(ending, usage=usage, trimmed=self.trimmer.left_out if self.trimmer else 0)

    async def ask(self, ask_model: AskModel, turn: Turn, emit: Emit[Event]) -> Step:
        self._check_spending()
        if self.trimmer is None or _outermost.get():
            step = await ask_model(turn, emit)
        else:
            step = await self.trimmer.ask(ask_model, turn, emit)
        self.spent += step.usage
        return step

    def _check_spending(self) -> None:
        if self.spent.total_tokens >= self.max_tokens:
            detail = f"the turn has used {self.spent.total_tokens} of its {self.max_tokens} tokens"
            raise Problem(500, "usage_limit", detail, {"x-should-retry": "false"})

    @contextmanager
    def calling(self, call: ToolCall) -> Iterator[None]:
        token = _outermost.set(_outermost.get() or call)
        try:
            with self.approver.working() if self.approver else nullcontext():
                yield
        finally:
            _outermost.reset(token)

    async def refusal(self, call: ToolCall, *, needs_approval: bool) -> ToolResult | None:
        """Why the call may not run, if so. A tool that has started cannot pause for a person."""
        if self.spent.total_tokens >= self.max_tokens and current_journal().key_if_new(call):
            self._check_spending()  # No model call is left to read its result.
        if self.approver is None or _outermost.get() is not call:
            return NOBODY_TO_ASK if needs_approval else None
        key = current_journal().key_if_new(call)
        return await self.approver.refusal(key, call, needed=needs_approval) if key else None

    def is_approved(self, call: ToolCall) -> bool:
        if self.approver is None or not self.approver.verdicts:
            return False
        return self.approver.verdicts.get(current_journal().key_if_new(call) or "") == "approved"

    def reporter(self) -> Callable[[str], Awaitable[None]]:
        """For the current call's progress. A slow client, or none, must not hold up the tool."""
        call = _outermost.get()

        async def report(text: str) -> None:
            if call is not None and self.emit is not None:
                text = text[:_PROGRESS_CHARS].encode(errors="replace").decode()
                with anyio.move_on_after(_PROGRESS_WAIT):
                    await self.emit(Event("progress", {"id": call.id, "text": text}))

        return report
