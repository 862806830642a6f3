"""Run each transaction whole, in a thread, under a timeout.

SQLAlchemy's async layer can leak a connection when its cleanup is cancelled. A thread always
reaches its commit or rollback, and the statement timeout bounds it once its caller has left.
"""

import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple, cast

import anyio
import sqlalchemy as sa
from pydantic_core import to_json

from ..concurrency.deadlines import CallTimeout, call_timeout, stop_if_late
from ..problems import Problem

T = TypeVar("T")
Args = TypeVarTuple("Args")

log = logging.getLogger(__name__)

_TAKE_LOCK = sa.select(sa.func.pg_advisory_xact_lock(sa.bindparam("lock", type_=sa.BigInteger)))


class Unavailable(Problem):
    def __init__(self) -> None:
        super().__init__(503, "unavailable", "the database is unavailable", {"retry-after": "1"})


def new_id() -> str:
    """Unguessable, and in order of creation, so that an id is also a page cursor."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def dumps(value: object) -> str:
    return to_json(value).decode()


def _is_outage(error: Exception) -> bool:
    lost = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
    return lost or isinstance(error, CallTimeout | sa.exc.OperationalError | sa.exc.TimeoutError)


def take_turns(connection: sa.Connection, lock: int) -> None:
    """Hold back other transactions that ask for this lock. Call it before any other statement."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(_TAKE_LOCK, {"lock": lock})


class Database:
    """One pool of connections. Work that must not starve has a pool of its own."""

    def __init__(self, engine: sa.Engine, timeout: float, turn: anyio.Lock | None = None) -> None:
        """SQLite has one writer, and its lock is not fair. So its pools queue for one `turn`."""
        self.engine, self._timeout, self._turn = engine, timeout, turn
        self._threads = anyio.CapacityLimiter(cast(sa.QueuePool, engine.pool).size())
        self._next_in_line = anyio.Lock(fast_acquire=True)

    async def run(self, fn: Callable[[sa.Connection, *Args], T], *args: *Args) -> T:
        """Return `fn(connection, *args)`, run in a thread as one transaction.

        It commits if `fn` returns and rolls back if it raises. Raises `Unavailable`, a 503, in an
        outage or after APP_DATABASE_TIMEOUT. The thread is not stopped by that or by cancellation,
        so the transaction may still commit afterwards.
        """

        def transaction() -> T:
            with self.engine.begin() as connection:
                return fn(connection, *args)

        def in_a_thread() -> Awaitable[T]:
            return anyio.to_thread.run_sync(
                transaction, abandon_on_cancel=True, limiter=self._threads
            )

        await stop_if_late()
        try:
            with call_timeout(self._timeout, "the database"):
                if self._turn is None:
                    return await in_a_thread()
                async with self._next_in_line, self._turn:  # One of each pool's is in the queue.
                    return await in_a_thread()
        except Exception as error:
            if not _is_outage(error):
                raise
            log.warning("the database is unavailable", extra={"reason": reason_for(error)})
            raise Unavailable from None

    async def insist(self, fn: Callable[[sa.Connection, *Args], T], *args: *Args) -> T:
        """Wait out an outage. `fn` must be safe to repeat after it has committed."""
        while True:
            try:
                return await self.run(fn, *args)
            except Unavailable:
                await anyio.sleep(0.5)


def reason_for(error: BaseException) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]
