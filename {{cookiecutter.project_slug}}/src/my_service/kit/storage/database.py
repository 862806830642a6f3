"""Run each transaction whole, in a thread, under a timeout.

SQLAlchemy's async layer can leak a connection when its cleanup is cancelled. A thread always
reaches its commit or rollback, and the statement timeout bounds it once its caller has left.
"""

import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import anyio
import sqlalchemy as sa
from pydantic_core import to_json

from ..concurrency.deadlines import CallTimeout, call_timeout, stop_if_late
from ..problems import Problem
from ..runtime.environment import SettingsError

T = TypeVar("T")
Args = TypeVarTuple("Args")

log = logging.getLogger(__name__)

_CONNECTIONS = 8


class Unavailable(Problem):
    def __init__(self) -> None:
        super().__init__(503, "unavailable", "the database is unavailable", {"retry-after": "1"})


def new_id() -> str:
    """Unguessable, and in order of creation, so that an id is also a page cursor."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def dumps(value: object) -> str:
    return to_json(value).decode()


def create_engine(address: str, timeout: float, idle_timeout: float) -> sa.Engine:
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    options: dict[str, Any] = {"pool_size": _CONNECTIONS, "max_overflow": 0}
    # Keep statements' parameters out of error messages, because they hold users' text.
    options |= {"pool_timeout": timeout, "hide_parameters": True}
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        milliseconds = math.ceil(timeout * 1000)
        limits = f"-c statement_timeout={milliseconds}"
        # End a transaction that sits idle. Otherwise a replica that freezes inside one would keep
        # its locks for ever.
        limits += f" -c idle_in_transaction_session_timeout={math.ceil(idle_timeout * 1000)}"
        arguments = {
            "connect_timeout": math.ceil(timeout),
            "tcp_user_timeout": milliseconds,
            "options": f"{limits} {url.query.get('options', '')}",
        }
        url = url.set(drivername="postgresql+psycopg")
        engine = sa.create_engine(url, connect_args=arguments, pool_pre_ping=True, **options)
        sa.event.listen(engine, "handle_error", _drop_read_only_connections)
        return engine
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise SettingsError("APP_DATABASE_URL: must be sqlite:///FILE or postgresql://...")

    engine = sa.create_engine(url, connect_args={"timeout": timeout}, **options)

    @sa.event.listens_for(engine, "do_connect")
    def create_privately(*_: object) -> None:
        if not Path(url.database or "").exists():
            Path(url.database or "").touch(0o600)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Take the write lock when the transaction begins. If SQLite has to upgrade a read lock
        # later, it fails at once and does not wait.
        connection.isolation_level = "IMMEDIATE"
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON")

    return engine


def _drop_read_only_connections(context: sa.engine.ExceptionContext) -> None:
    """Close a connection on which a write was refused as read-only.

    After a failover the old primary answers that way, and a new connection may reach the new one.
    """
    if getattr(context.original_exception, "sqlstate", None) == "25006":
        context.is_disconnect = True


def _is_outage(error: Exception) -> bool:
    lost = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
    return lost or isinstance(error, CallTimeout | sa.exc.OperationalError | sa.exc.TimeoutError)


def take_turns(connection: sa.Connection, lock: int) -> None:
    """Hold back other transactions that ask for this lock. Call it before any other statement."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))


class Database:
    def __init__(self, engine: sa.Engine, timeout: float) -> None:
        self.engine, self._timeout = engine, timeout
        # SQLite has one writer, and more threads would only sleep on its lock.
        self._threads = anyio.CapacityLimiter(1 if engine.name == "sqlite" else _CONNECTIONS)

    async def run(self, fn: Callable[[sa.Connection, *Args], T], *args: *Args) -> T:
        """Return `fn(connection, *args)`, run in a thread as one transaction.

        It commits if `fn` returns and rolls back if it raises. Raises `Unavailable`, a 503, in an
        outage or after APP_DATABASE_TIMEOUT. The thread is not stopped by that or by cancellation,
        so the transaction may still commit afterwards.
        """

        def transaction() -> T:
            with self.engine.begin() as connection:
                return fn(connection, *args)

        await stop_if_late()
        try:
            with call_timeout(self._timeout, "the database"):
                return await anyio.to_thread.run_sync(
                    transaction, abandon_on_cancel=True, limiter=self._threads
                )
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
