"""Bring the database up to date. Every replica does this as it starts, one at a time.

The kit's migrations and the service's own are two branches of one Alembic history, in two
folders. Each grows at its own head, so an update of the kit never collides with the service's.
"""

from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from alembic import command
from alembic.autogenerate.api import AutogenContext
from alembic.config import Config
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from ...runtime.environment import SettingsError
from ..database import reason_for, take_turns
from ..tables import KIT_TABLES, metadata

_LOCK = 0x5C4E3A
_ANY_VERSION = sa.text("SELECT count(*) FROM alembic_version")
_HERE = Path(__file__).parent


def config_for(connection: sa.Connection, own: Path | None = None) -> Config:
    """With `own`, the folder of the service's migrations, it compares the service's tables."""

    def is_compared(item: object, name: str | None, kind: str, *_: object) -> bool:
        return kind != "table" or (name in KIT_TABLES) == (own is None)

    compare = {"target_metadata": metadata, "include_object": is_compared, "render_item": _portably}
    config = Config(attributes={"connection": connection, **compare})
    folders = "\n".join(str(folder) for folder in (_HERE / "versions", own) if folder)
    options = {"script_location": str(_HERE), "version_locations": folders}
    for name, value in (options | {"path_separator": "newline"}).items():
        config.set_main_option(name, value.replace("%", "%%"))
    return config


def _portably(kind: str, item: Any, context: AutogenContext) -> str | Literal[False]:
    """Migrations are written against SQLite, whose SQL for these defaults PostgreSQL refuses."""
    if kind == "type":  # Alembic writes JSONB's inner type with no prefix and no import.
        context.imports.add("from sqlalchemy import Text")
    default = getattr(item, "arg", None) if kind == "server_default" else None
    known = {sa.False_: "sa.false()", sa.True_: "sa.true()", type(sa.func.now()): "sa.func.now()"}
    return known.get(type(default), False)


def run_all(connection: sa.Connection, own: Path | None) -> None:
    """The kit's go first, because the service's may refer to its tables."""
    for target in (_kits_head(connection), "heads"):
        command.upgrade(config_for(connection, own), target)


def upgrade(engine: sa.Engine, own: Path | None) -> None:
    doing = "cannot open it"
    try:
        with engine.connect() as connection:
            if engine.name == "sqlite":
                # SQLite alters a table by dropping it, which would cascade to its children.
                connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
            else:
                for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
                    connection.exec_driver_sql(f"SET LOCAL {limit} = 0")
            take_turns(connection, _LOCK)
            _refuse_another_apps(connection)
            doing = "a migration failed, and nothing was changed"
            run_all(connection, own)
            connection.commit()
    except (sa.exc.DBAPIError, OSError) as error:
        raise SettingsError(f"APP_DATABASE_URL: {doing}: {reason_for(error)}") from None
    except CommandError as error:
        raise SettingsError(f"APP_DATABASE_URL: its schema is newer than us ({error})") from None
    finally:
        engine.dispose()


def _refuse_another_apps(connection: sa.Connection) -> None:
    tables = sa.inspect(connection).get_table_names()
    has_a_history = "alembic_version" in tables and connection.scalar(_ANY_VERSION)
    if has_a_history and "run_events" not in tables:
        raise SettingsError(
            "APP_DATABASE_URL: its alembic_version table is another app's: "
            "give this service a database or a schema of its own"
        )


def write_migration(own: Path, message: str) -> None:
    """Write into `own` the step from its last migration to the service's tables as they are now."""
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
        run_all(connection, own)
        config, kits_head = config_for(connection, own), _kits_head(connection)
        own_heads = set(ScriptDirectory.from_config(config).get_heads()) - {kits_head}
        head = own_heads.pop() if own_heads else kits_head
        command.revision(config, message, autogenerate=True, head=head, version_path=own)


def _kits_head(connection: sa.Connection) -> str:
    [head] = ScriptDirectory.from_config(config_for(connection)).get_heads()
    return head
