"""Continue a conversation within a request. Like any request's work, it can be cancelled."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent, Ending, Message, Turn
from ..agent.errand import current_errand
from ..agent.journal import current_journal
from ..agent.transcript import Transcript
from ..concurrency import memory
from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem
from . import conversations
from .database import Database, Unavailable, new_id
from .owners import owner_for
from .trimming import Trimmer

# A client may stop one turn and start the next at once, before the first has released the
# conversation. So a busy conversation is tried again after each of these pauses.
_PATIENCE = (0.05, 0.15, 0.3)


@dataclass(frozen=True)
class StoredTurns:
    database: Database
    replica: str
    max_bytes: int
    max_history_chars: int
    _in_progress: set[str] = field(default_factory=set)

    def continuing(self, agent: Agent, caller: str, identifier: str) -> Agent:
        return partial(self._turn, agent, owner_for(caller), identifier)

    async def _turn(
        self, agent: Agent, owner: str, identifier: str, turn: Turn, emit: Emit[Event]
    ) -> Ending:
        holder, transcript, run = new_id(), Transcript(emit), self.database.run
        current_errand().trimmer = Trimmer(self.max_history_chars)
        self._in_progress.add(holder)
        try:
            position, messages = await self._begin(owner, identifier, holder, turn.messages)
            save = partial(self._save, identifier, holder, position)
            current_journal().watchers.append(partial(transcript.saving, save))
            end = partial(run, conversations.end_turn, identifier, holder)
            try:
                memory.hold(6 * conversations.weight_of(messages), "history")
                await current_journal().remember("position", position)
                ending = await agent(replace(turn, messages=messages), transcript)
                stored = await end(transcript.replies(), position)
            except BaseException:
                with bounded_cleanup(0.5, "a turn"), suppress(Unavailable):
                    await end(transcript.so_far(), position)
                raise
            if not stored:
                raise _lost_its_place()
            return ending
        finally:
            self._in_progress.remove(holder)

    async def _save(
        self, identifier: str, holder: str, position: int, replies: list[Message], has_run: bool
    ) -> None:
        def save(connection: sa.Connection) -> None:
            if not has_run and conversations.position_held(connection, identifier, holder) is None:
                raise _lost_its_place()
            conversations.save_tool_calls(connection, identifier, position, replies)

        await (self.database.insist if has_run else self.database.run)(save)

    async def _begin(
        self, owner: str, identifier: str, holder: str, asked: list[Message]
    ) -> tuple[int, list[Message]]:
        # A repeat with the same Idempotency-Key is the same turn, with the same history before it.
        resumed: int | None = current_journal().recall("position")

        def begin(connection: sa.Connection) -> tuple[int, list[Message]]:
            if position := resumed:
                conversations.resume_turn(connection, owner, identifier, holder, self.replica)
            else:
                position = conversations.begin_turn(
                    connection,
                    owner=owner,
                    identifier=identifier,
                    asked=asked,
                    holder=holder,
                    replica=self.replica,
                    max_bytes=self.max_bytes,
                )
            earlier = conversations.history(connection, identifier, position)
            return position, conversations.continued(earlier, asked)

        for pause in _PATIENCE:
            with suppress(conversations.Busy):
                return await self.database.run(begin)
            await anyio.sleep(pause)
        return await self.database.run(begin)

    async def release_abandoned(
        self, held: list[sa.Row[str, str, str]], alive: Collection[str]
    ) -> None:
        """End turns whose replica has died, or whose own cleanup never reached the database."""
        for identifier, holder, replica in held:
            if holder not in self._in_progress and (
                replica == self.replica or replica not in alive
            ):
                await self.database.run(conversations.end_turn, identifier, holder)


def _lost_its_place() -> Problem:
    return conversations.not_found("conversation, or the turn lost its place in it")
