"""Execute one run: the body of the DBOS workflow."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent, Message, Turn
from ..agent.errand import Errand
from ..agent.journal import Effect, Journal
from ..agent.paragraphs import Paragraphs
from ..agent.records import Record
from ..agent.transcript import Transcript
from ..concurrency.deadlines import budget, paused_call_timeouts
from ..concurrency.drain import Drain, Overloaded, ShuttingDown
from ..concurrency.grace import cancel_once, grace_of
from ..concurrency.memory import SMALL, Account
from ..concurrency.streams import Emit, open_stream
from ..concurrency.unwrap import unwrap_single
from ..context import request_id
from ..events import Event
from ..problems import Problem, report
from ..runtime.lifespan import Runtime
from ..runtime.settings import KitSettings
from . import runs, version_1, waiting
from .database import Database, Unavailable, new_id
from .pausing import Pause
from .trimming import Trimmer
from .watch import Watch

log = logging.getLogger(__name__)

_WRITE_EVERY = 0.05  # Tokens that arrive within this time share a row and a commit.
_CHECK_EVERY = 0.2
_WAIT_FOR_MEMORY = 1
_COPIES = 8  # Of its messages: read, parsed, hashed for the journal, and sent to the model.

Ending = Problem | dict[str, Any]

_in_an_effect: ContextVar[bool] = ContextVar("in_an_effect", default=False)


class Runner:
    def __init__(
        self, database: Database, agent: Agent, runtime: Runtime[KitSettings], watch: Watch
    ) -> None:
        self._requests, self._memory, self._watch = runtime.drain, runtime.admission.memory, watch
        self.drain = Drain()
        self.executing: list[str] = []
        self._parked: set[str] = set()
        """Runs that will get no further on this replica, because it is stopping."""
        self._effects = 0
        self._database, self._agent, self._settings = database, agent, runtime.settings
        self._active: dict[str, tuple[str, anyio.CancelScope]] = {}

    async def execute(self, workflow: str) -> None:
        self.executing.append(workflow)
        try:
            with suppress(ShuttingDown), grace_of(self._settings.cancel_grace), self.drain.admit():
                has_ended = await self._attempt_when_it_fits(workflow)
                # The run may still be open: a replica that woke from a freeze can take it over from
                # us for a moment. Then it must not be recorded as ended.
                if has_ended or not await self._database.insist(runs.still_open, [workflow]):
                    return
        finally:
            self.executing.remove(workflow)
        # The run is not over, so DBOS must keep it pending for another attempt. It records a return
        # or any other error as the end of the workflow.
        raise asyncio.CancelledError

    def is_stuck_here(self, identifier: str, status: str) -> bool:
        """Whether a reader of the run would only hold up this replica's shutdown."""
        return identifier in self._parked or (status == "waiting" and self._requests.draining)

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

    async def _attempt_when_it_fits(self, workflow: str) -> bool:
        """A run has been accepted, so it waits for memory where a request would be refused."""
        insist, attempt_id = self._database.insist, new_id()
        caller, size, attempt = await insist(_begin_if_small, workflow, attempt_id)
        with Account(self._memory, caller, lambda: False) as account:
            while not _is_small(size):
                with suppress(Overloaded):
                    account.hold("messages", size * _COPIES, may_refuse=True)
                    attempt = await insist(runs.begin, workflow, attempt_id)
                    break
                await anyio.sleep(_WAIT_FOR_MEMORY)
                if not await insist(runs.still_open, [workflow]):
                    break
            return attempt is not None and await self._attempt(workflow, attempt)

    async def _attempt(self, workflow: str, attempt: runs.Attempt) -> bool:
        """Returns whether it has recorded the run's end."""
        request_id.set(attempt.request_id)
        identifier, pause, ended = attempt.run_id, Pause(attempt.verdicts), None
        with cancel_once(scope := anyio.CancelScope()):
            self._active[attempt.id] = workflow, scope
            try:
                ending, replies = await self._answer(attempt, pause)
            except Exception as error:
                ending, replies = report(error), None
            finally:
                del self._active[attempt.id]
        if scope.cancelled_caught:
            outcome = "revoked"
        elif pause.scope.cancelled_caught:
            outcome, patience = "waiting", self._settings.approval_timeout
            await self._database.insist(waiting.begin, attempt, pause.wanted, patience)
        else:
            outcome = ending.code if isinstance(ending, Problem) else "done"
            ended = await self._database.insist(
                runs.finish, identifier, attempt.id, ending, replies
            )
        log.info("run", extra={"run_id": identifier, "outcome": outcome})
        if ended:
            self._watch.publish(identifier, *ended)
        else:
            self._watch.wake(identifier)
        return ended is not None

    async def _answer(
        self, attempt: runs.Attempt, pause: Pause
    ) -> tuple[Ending, list[Message] | None]:
        answer: tuple[Ending, list[Message] | None] = {}, None
        insist, last_event, settings = self._database.insist, attempt.last_event, self._settings

        async def produce(emit: Emit[Event]) -> None:
            nonlocal answer
            transcript = Transcript(Paragraphs(emit))
            trimmer = attempt.turn and Trimmer(settings.max_history_chars)
            errand = Errand(attempt.caller, transcript, settings.max_turn_tokens, pause, trimmer)
            agent = partial(self._agent, Turn(attempt.messages), transcript)
            try:
                with pause.scope, budget(settings.run_budget, "the run"), unwrap_single():
                    journal = await self._journal_for(attempt, transcript)
                    with journal.active():
                        ending = await errand.run(agent)
                    answer = ending.summary(), transcript.replies()
            except Exception as error:
                answer = report(error), transcript.so_far()

        async with open_stream(produce, buffer=4096, while_full=paused_call_timeouts) as events:
            while batch := _merge_text(await events.take_all()):
                added = await insist(runs.append, attempt, last_event, batch)
                self._watch.publish(attempt.run_id, "running", added)
                last_event += len(batch)
                await anyio.sleep(_WRITE_EVERY)
        return answer

    async def _journal_for(self, attempt: runs.Attempt, transcript: Transcript) -> Journal:
        async def write(key: str, record: Record) -> Record:
            return await self._database.insist(runs.write_step, attempt, key, record)

        async def save(replies: list[Message], has_run: bool) -> None:
            await self._database.insist(runs.save_tool_calls, attempt, replies, has_run)

        earlier = attempt.journal
        if attempt.resumed and not (earlier or attempt.verdicts):
            earlier = await version_1.adopt(self._database, attempt)
        journal = Journal(attempt.run_id, earlier, write)
        journal.watchers.append(partial(self._unless_stopping, attempt.run_id))
        if attempt.turn is not None:
            journal.watchers.append(partial(transcript.saving, save))
        return journal

    @asynccontextmanager
    async def _unless_stopping(self, identifier: str, effect: Effect) -> AsyncIterator[None]:
        """A tool that started now might be cut. The replica that takes the run over can run it."""
        # A tool that has started may call others, as a sub-agent does, and cannot end without them.
        if self._requests.draining and not _in_an_effect.get():
            self._parked.add(identifier)
            self._watch.wake_readers()
            await anyio.sleep_forever()
        self._effects += 1
        token = _in_an_effect.set(True)
        try:
            yield
        finally:
            _in_an_effect.reset(token)
            self._effects -= 1

    async def wait_for_effects(self) -> None:
        """Wait for the tools that have started and are not repeatable."""
        while self._effects:  # noqa: ASYNC110 (only at shutdown)
            await anyio.sleep(0.01)


def _is_small(size: int) -> bool:
    return size * _COPIES < SMALL


def _begin_if_small(
    connection: sa.Connection, workflow: str, attempt_id: str
) -> tuple[str, int, runs.Attempt | None]:
    """The run's caller and size. Most need no room, and are spared a second transaction."""
    caller, size = runs.weigh(connection, workflow) or ("", 0)
    return caller, size, runs.begin(connection, workflow, attempt_id) if _is_small(size) else None


def _merge_text(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for name, group in itertools.groupby(events, lambda event: event.name):
        if name in ("token", "reasoning"):
            merged.append(Event(name, {"text": "".join(event.data["text"] for event in group)}))
        else:
            merged += group
    return merged
