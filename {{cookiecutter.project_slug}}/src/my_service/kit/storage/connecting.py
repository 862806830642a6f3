"""From APP_DATABASE_URL to a pool of connections, each transaction of which has a time limit."""

import math
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ..runtime.environment import SettingsError

_SEVERAL_HOSTS = re.compile(r"(postgres[\w+]*://(?:[^/]*@)?)([^/?@]*,[^/?@]*)([/?].*)?", re.DOTALL)
_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::(\d+))?")


def create_engine(address: str, timeout: float, idle_timeout: float, size: int = 8) -> sa.Engine:
    url = _parse(address)
    options: dict[str, Any] = {"pool_size": size, "max_overflow": 0}
    # Keep statements' parameters out of error messages, because they hold users' text.
    options |= {"pool_timeout": timeout, "hide_parameters": True}
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return _for_postgresql(url, timeout, idle_timeout, options)
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise SettingsError("APP_DATABASE_URL: must be sqlite:///FILE or postgresql://...")
    return _for_sqlite(url, timeout, options)


def _parse(address: str) -> sa.URL:
    try:
        if not (several := _SEVERAL_HOSTS.fullmatch(address)):
            return sa.make_url(address)
        # libpq's way to list the hosts of a cluster. SQLAlchemy wants them in the query.
        found = [*filter(None, map(_HOST_AND_PORT.fullmatch, several[2].split(",")))]
        hosts, ports = ",".join(f[1] for f in found), ",".join(f[2] or "5432" for f in found)
        url = sa.make_url(several[1] + (several[3] or ""))
        return url.update_query_dict({"host": hosts, "port": ports})
    except (sa.exc.ArgumentError, ValueError):
        return sa.URL.create("unknown")


def _for_postgresql(
    url: sa.URL, timeout: float, idle_timeout: float, options: dict[str, Any]
) -> sa.Engine:
    """Nothing here outlasts a transaction, because PgBouncer may give the next one to another."""
    milliseconds = math.ceil(timeout * 1000)
    arguments = {
        "connect_timeout": math.ceil(timeout),
        "tcp_user_timeout": milliseconds,
        "prepare_threshold": None,
    }
    url = url.set(drivername="postgresql+psycopg")
    engine = sa.create_engine(url, connect_args=arguments, pool_pre_ping=True, **options)
    # The second ends a transaction that sits idle. Otherwise a replica that freezes inside one
    # would keep its locks for ever. `SET` takes no snapshot, so isolation can still be set.
    limits = f"SET LOCAL statement_timeout = {milliseconds}; "
    limits += f"SET LOCAL idle_in_transaction_session_timeout = {math.ceil(idle_timeout * 1000)}"

    @sa.event.listens_for(engine, "begin")
    def set_limits(connection: sa.Connection) -> None:
        if not getattr(connection.connection.dbapi_connection, "autocommit", False):
            connection.exec_driver_sql(limits)

    sa.event.listen(engine, "handle_error", _drop_read_only_connections)
    return engine


def _for_sqlite(url: sa.URL, timeout: float, options: dict[str, Any]) -> sa.Engine:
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
