"""Continue a conversation within a request. Like any request's work, it can be cancelled."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent, Ending, Message, Turn
from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.streams import Emit
from ..web.sse import Event
from . import conversations
from .database import Database, Unavailable, new_id
from .transcript import Transcript

# A client that stops one turn and starts the next at once is ahead of the first one's cleanup.
_PATIENCE = (0.05, 0.15, 0.3)


@dataclass(frozen=True)
class StoredTurns:
    database: Database
    replica: str
    max_bytes: int
    _in_progress: set[str] = field(default_factory=set)

    def continuing(self, agent: Agent, owner: str, identifier: str) -> Agent:
        return partial(self._turn, agent, owner, identifier)

    async def _turn(
        self, agent: Agent, owner: str, identifier: str, turn: Turn, emit: Emit[Event]
    ) -> Ending:
        holder, transcript, run = new_id(), Transcript(emit), self.database.run
        self._in_progress.add(holder)
        try:
            messages = await self._begin(owner, identifier, holder, turn.messages)
            try:
                ending = await agent(Turn(messages, turn.options), transcript)
            except BaseException:
                with bounded_cleanup(0.5, "a turn"), suppress(Unavailable):
                    await run(conversations.end_turn, identifier, holder)
                raise
            replies = transcript.replies()
            if not await run(conversations.end_turn, identifier, holder, replies):
                raise conversations.not_found("conversation, or the turn lost its place in it")
            return ending
        finally:
            self._in_progress.remove(holder)

    async def _begin(
        self, owner: str, identifier: str, holder: str, asked: list[Message]
    ) -> list[Message]:
        def begin(connection: sa.Connection) -> list[Message]:
            conversations.begin_turn(
                connection,
                owner=owner,
                identifier=identifier,
                asked=asked,
                holder=holder,
                replica=self.replica,
                max_bytes=self.max_bytes,
            )
            return conversations.continued(conversations.history(connection, identifier), asked)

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
