"""Execute one run: the body of the DBOS workflow."""

import asyncio
import itertools
import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import anyio

from ..agent.contract import Agent, Message, Turn
from ..concurrency.deadlines import budget, paused_call_timeouts
from ..concurrency.drain import Drain, ShuttingDown
from ..concurrency.streams import Emit, open_stream
from ..upstream.context import request_id
from ..web.problems import Problem, report
from ..web.sse import Event
from . import runs
from .database import Database, Unavailable, new_id
from .steps import with_recorded_steps
from .transcript import Transcript

log = logging.getLogger(__name__)

_WRITE_EVERY = 0.05  # Tokens that arrive within this time share a row and a commit.
_CHECK_EVERY = 0.2


class Runner:
    def __init__(self, database: Database, agent: Agent, run_budget: float) -> None:
        self.drain = Drain()
        self.executing: list[str] = []
        self._database, self._agent, self._budget = database, agent, run_budget
        self._active: dict[str, tuple[str, anyio.CancelScope]] = {}

    async def execute(self, identifier: str) -> None:
        self.executing.append(identifier)
        try:
            with suppress(ShuttingDown), self.drain.admit():
                await self._attempt(identifier, new_id())
                # A replica that wakes from a freeze can take the run back for a moment.
                if not await self._database.insist(runs.still_open, [identifier]):
                    return
        finally:
            self.executing.remove(identifier)
        # Any other exit would be recorded as the workflow's end. This one leaves it pending.
        raise asyncio.CancelledError

    async def stop_revoked(self) -> None:
        """Cancel attempts whose run was cancelled, deleted or taken over, by any replica."""
        while True:
            await anyio.sleep(_CHECK_EVERY)
            if not (active := self._active.copy()):
                continue
            try:
                valid = await self._database.run(
                    runs.still_open, [run for run, _ in active.values()]
                )
            except Unavailable:
                continue
            for attempt in active.keys() - valid.values():
                active[attempt][1].cancel()

    async def _attempt(self, identifier: str, attempt: str) -> None:
        begun = await self._database.insist(runs.begin, identifier, attempt)
        if begun is None:
            return
        messages, origin, last_event = begun
        request_id.set(origin)
        outcome, replies = "revoked", None
        ending: Problem | dict[str, Any]
        with anyio.CancelScope() as scope:
            self._active[attempt] = identifier, scope
            try:
                ending, replies = await self._answer(identifier, attempt, messages, last_event)
            except Exception as error:
                ending = report(error)
            finally:
                del self._active[attempt]
            outcome = ending.code if isinstance(ending, Problem) else "done"
        if not scope.cancelled_caught:
            await self._database.insist(runs.finish, identifier, attempt, ending, replies)
        log.info("run", extra={"run_id": identifier, "outcome": outcome})

    async def _answer(
        self, identifier: str, attempt: str, messages: list[Message], last_event: int
    ) -> tuple[dict[str, Any], list[Message]]:
        agent = with_recorded_steps(self._agent)
        answer: tuple[dict[str, Any], list[Message]] = {}, []

        async def produce(emit: Emit[Event]) -> None:
            nonlocal answer
            transcript = Transcript(emit)
            with budget(self._budget, "the run"):
                answer = asdict(await agent(Turn(messages), transcript)), transcript.replies()

        async with open_stream(produce, buffer=4096, while_full=paused_call_timeouts) as events:
            while batch := _merge_text(await events.take_all()):
                await self._database.insist(runs.append, identifier, attempt, last_event, batch)
                last_event += len(batch)
                await anyio.sleep(_WRITE_EVERY)
        return answer


def _merge_text(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for name, group in itertools.groupby(events, lambda event: event.name):
        if name in ("token", "reasoning"):
            merged.append(Event(name, {"text": "".join(event.data["text"] for event in group)}))
        else:
            merged += group
    return merged
