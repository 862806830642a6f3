"""What a job has done so far, so that another attempt at it does nothing twice.

A job is a run, or a chat request together with its retries. Each attempt starts from the top, and
is given the recorded result of whatever an earlier one did. A tool that is not repeatable is
claimed in the journal before it starts. A claim with no result means that nobody knows how the
tool ended, and it is not started again.

The journal travels in a context variable, so it reaches the loop through any wrapper.
"""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem
from . import records
from .contract import Message, Step, ToolCall, ToolResult, Turn, Usage
from .records import Record

log = logging.getLogger(__name__)

UNKNOWN = ToolResult(
    "unknown",
    "Error: this call was interrupted, and its outcome is unknown. It may have taken effect. "
    "Do not make it again: check, or tell the user.",
)
NOT_STARTED = ToolResult("failed", "Error: not run, because the turn was interrupted")
_POLL = 0.1


@dataclass(eq=False)
class Effect:
    """One call of a tool that is not repeatable."""

    call: ToolCall
    result: ToolResult = UNKNOWN


Write = Callable[[str, Record], Awaitable[Record]]
"""Stores a record, unless its key has one already, and returns whichever is stored. The only
record that it replaces is one with no result, by one that has a result."""
Watcher = Callable[[Effect], AbstractAsyncContextManager[object]]
"""Entered around each new effect. If entering it raises, the tool does not start."""
Run = Callable[[str], Awaitable[ToolResult]]
"""Runs a tool, with this idempotency key."""


class RepeatRefused(Problem):
    def __init__(self, tool: str, because: str) -> None:
        detail = f"{tool} was not run, because {because}"
        super().__init__(424, "repeat_refused", detail, {"x-should-retry": "false"})


_current: ContextVar["Journal | None"] = ContextVar("journal", default=None)
# The key of the enclosing tool call. A tool may run an agent, whose calls are then its own.
_within: ContextVar[str] = ContextVar("within", default="")
# The key of the model step that asked for the current calls, and the calls of the current loop.
_plan: ContextVar[str] = ContextVar("plan", default="")
_loops_calls: ContextVar[list[ToolCall] | None] = ContextVar("loops_calls", default=None)
# For each enclosing call of a repeatable tool, the effects that have started inside it.
_inner_effects: ContextVar[tuple[list[Effect], ...]] = ContextVar("inner_effects", default=())


class OutsideATurn(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "a loop or a toolbox needs a turn, which has its caller, token cap and journal. "
            "Call the agent through answer_of or run_turn."
        )


def current_journal() -> "Journal":
    if (journal := _current.get()) is None:
        raise OutsideATurn
    return journal


class Journal:
    """One attempt's view of a job. With no `write`, it remembers only this attempt's effects.

    With `overlapping`, an earlier attempt may still be running, so its open claims are waited for.
    """

    def __init__(
        self,
        job: str = "",
        earlier: Mapping[str, Record] | None = None,
        write: Write | None = None,
        *,
        overlapping: bool = False,
    ) -> None:
        self.effects: list[Effect] = []
        """Those that have started, in this attempt or in one that it has replayed."""
        self.watchers: list[Watcher] = []
        self._job, self._write, self._overlapping = job or os.urandom(16).hex(), write, overlapping
        self._records = dict(earlier or {})
        self._times_asked: Counter[str] = Counter()
        self._loops_that_asked: Counter[tuple[str, str]] = Counter()
        self._steps_given: set[str] = set()
        self._keys: dict[ToolCall, str] = {}
        self._answered: list[tuple[list[Message], set[str]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def loop(self, messages: list[Message]) -> Iterator[None]:
        """Around one use of a loop. If a wrapper uses a loop again, its effects are replayed.

        After a loop that answered, a loop with other messages may also add effects of its own.
        """
        self._answered = [each for each in self._answered if each[0] != messages]
        calls: list[ToolCall] = []
        tokens = _loops_calls.set(calls), _plan.set("")
        try:
            yield
            self._answered.append((messages, {self._keys[call] for call in calls}))
        finally:
            _loops_calls.reset(tokens[0])
            _plan.reset(tokens[1])
            for call in calls:
                self._keys.pop(call, None)

    def recall(self, name: str) -> Any:
        """What an earlier attempt passed to `remember`, or None."""
        return self._records.get(name, {}).get("result")

    async def remember(self, name: str, value: object) -> Any:
        """Keep a JSON value for later attempts. The first one stands, and is returned."""
        return self.recall(name) or (await self._store(name, {"result": value}))["result"]

    def usage(self) -> Usage:
        """Of every model step that an earlier attempt recorded."""
        results = (record["result"] for record in self._records.values())
        steps = (each for each in results if isinstance(each, dict) and "usage" in each)
        return sum((Usage(**step["usage"]) for step in steps), Usage())

    def key_if_new(self, call: ToolCall) -> str | None:
        """The call's key in every attempt. None if one of them has started or declined it."""
        key, record = self._look_up(call)
        return None if "claim" in record or record["result"] is not None else key

    async def step(
        self,
        ask: Callable[[Turn, Emit[Event]], Awaitable[Step]],
        turn: Turn,
        emit: Emit[Event],
        toolbox: str = "",
    ) -> tuple[Step, bool]:
        """Return the model's next step, and whether it comes from an earlier attempt.

        A prompt may change between attempts, so it cannot tell two loops apart. A loop is known by
        the name of its `toolbox`, and by how many with that name asked this question before it.
        """
        if self._write is None:
            return await ask(turn, emit), False
        question = records.question_key(turn.messages, _within.get())
        key = question + records.prompt_key(turn.messages)
        loop = [toolbox, self._loops_that_asked[question, toolbox]]
        self._loops_that_asked[question, toolbox] += 1
        self._times_asked[key] += 1
        first_time = self._times_asked[key] == 1
        key += str(self._times_asked[key])
        if first_time and key not in self._records:
            key = self._plan_for(question, loop) or key
        _plan.set(key)
        self._steps_given.add(key)
        if record := self._records.get(key):
            step = records.step_from(record["result"])
            if step.text:
                await emit(Event("token", {"text": step.text}))
            return step, True
        step = await ask(turn, emit)
        record = {**records.step_record(step), "loop": loop}
        if await self._write(key, record) != record:
            detail = "another attempt at this request is in progress"
            raise Problem(409, "conflict", detail, {"retry-after": "1"})
        return step, False

    def _plan_for(self, question: str, loop: list[Any]) -> str | None:
        """This loop's step from under another prompt. Its tools may have run, so it stands."""
        for key, record in self._records.items():
            # Stored formats 1 to 3 do not say whose it is. It goes to the main toolbox's loop.
            is_its_own = key.startswith(question) and record.get("loop", ["", loop[1]]) == loop
            if is_its_own and key not in self._steps_given and record["result"]["tool_calls"]:
                return key
        return None

    async def run_repeatable(self, call: ToolCall, run: Run) -> ToolResult:
        run = partial(_owning_up, run)
        if self._write is None:
            return await run(call.idempotency_key)
        key, record = self._look_up(call)
        if record["result"] is not None:
            return ToolResult(**record["result"])
        return await self._settle(key, record, await _run_within(key, run, record))

    async def decline(self, call: ToolCall, reason: ToolResult) -> ToolResult:
        """For a call that is not to run. An earlier attempt, under other settings, may have."""
        key, record = self._look_up(call)
        if key in self._records:
            return await self._settle(key, record, UNKNOWN)
        return await self._settle(key, {**record, "declined": True}, reason)

    async def run_once(self, call: ToolCall, run: Run, *, timeout: float) -> ToolResult:
        """Run the tool, unless any attempt has started this call. May raise `RepeatRefused`."""
        key, record = self._look_up(call)
        if (calls := _loops_calls.get()) is not None:
            calls.append(call)
        if "declined" in record:
            return ToolResult(**record["result"])
        if is_new := key not in self._records:
            self._refuse_a_changed_plan(call)
        # Listed before it is claimed, so that an error which is sent meanwhile warns of it.
        self.effects.append(effect := Effect(call))
        for inside in _inner_effects.get():
            inside.append(effect)
        if is_new:
            async with AsyncExitStack() as watching:
                if await self._claim(key, record, effect, watching):
                    return await self._perform(key, effect, run)
        with anyio.move_on_after(timeout):
            while self._overlapping and self._records[key]["result"] is None:
                await anyio.sleep(_POLL)
                await self._store(key, record)  # It changes nothing, and returns what is there.
        effect.result = await self._settle(key, {"claim": "", **self._records[key]}, UNKNOWN)
        return effect.result

    async def _claim(
        self, key: str, record: Record, effect: Effect, watching: AsyncExitStack
    ) -> bool:
        claim = os.urandom(8).hex()
        try:
            for watcher in self.watchers:
                await watching.enter_async_context(watcher(effect))
            stored = await self._store(key, {**record, "claim": claim})
        except BaseException:
            effect.result = NOT_STARTED
            self.effects.remove(effect)
            raise
        return stored.get("claim") == claim

    async def _perform(self, key: str, effect: Effect, run: Run) -> ToolResult:
        record = self._records[key]
        try:
            effect.result = await _run_within(key, run, record)
        finally:
            facts = {"tool": effect.call.name, "outcome": effect.result.outcome}
            log.info("tool", extra=facts | {"idempotency_key": record["idempotency_key"]})
        return await self._settle(key, record, effect.result)

    def _refuse_a_changed_plan(self, call: ToolCall) -> None:
        """A model that is asked again may word the same refund differently."""
        accounted_for = set(self._keys.values()).union(*(keys for _, keys in self._answered))
        for key in self._records.keys() - accounted_for:
            record = self._records[key]
            same_tool = (record.get("name"), record.get("within")) == (call.name, _within.get())
            same_step = _plan.get() and record.get("plan") == _plan.get()  # It is next in line.
            if same_tool and not same_step and "declined" not in record:
                raise RepeatRefused(call.name, "an earlier attempt ran it with other arguments")

    def _look_up(self, call: ToolCall) -> tuple[str, Record]:
        if call not in self._keys:
            self._keys[call] = self._next_key(call)
        key = self._keys[call]
        new = {**records.call_record(call, key, _within.get()), "plan": _plan.get()}
        return key, self._records.get(key, new)

    def _next_key(self, call: ToolCall) -> str:
        taken, previous = set(self._keys.values()), ""
        for occurrence in itertools.count():
            key = records.call_key(self._job, call, occurrence, _within.get())
            if key not in taken:
                break
            previous = key
        # Models try again whatever they are told. If the last try may have worked, this is it.
        return previous if key not in self._records and self._is_in_doubt(previous) else key

    def _is_in_doubt(self, key: str) -> bool:
        record = self._records.get(key, {})
        outcome = (record.get("result") or {}).get("outcome")
        return outcome == "unknown" or ("claim" in record and outcome == "timed_out")

    async def _settle(self, key: str, record: Record, result: ToolResult) -> ToolResult:
        if record["result"] is None:
            record = await self._store(key, records.with_result(record, result))
        return ToolResult(**record["result"])

    async def _store(self, key: str, record: Record) -> Record:
        self._records[key] = record if self._write is None else await self._write(key, record)
        return self._records[key]


async def _owning_up(run: Run, idempotency_key: str) -> ToolResult:
    """A repeatable tool that fails after an agent inside it has had an effect is not repeatable."""
    effects: list[Effect] = []
    token = _inner_effects.set((*_inner_effects.get(), effects))
    try:
        result = await run(idempotency_key)
    finally:
        _inner_effects.reset(token)
    started = {each.call.name: each.result for each in effects if each.result is not NOT_STARTED}
    if result.outcome == "done" or not started:
        return result
    names = ", ".join(f"{name} ({each.outcome})" for name, each in started.items())
    return ToolResult("unknown", f"{result.content}. It had run {names}. Do not repeat it.")


async def _run_within(key: str, run: Run, record: Record) -> ToolResult:
    token = _within.set(key)
    try:
        return await run(record["idempotency_key"])
    finally:
        _within.reset(token)
