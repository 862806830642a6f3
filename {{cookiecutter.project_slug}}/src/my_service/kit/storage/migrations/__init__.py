"""Bring the database up to date. Every replica does this as it starts, one at a time."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from ...runtime.environment import SettingsError
from ..database import reason_for, take_turns
from ..tables import metadata

_LOCK = 0x5C4E3A


def config_for(connection: sa.Connection) -> Config:
    config = Config(attributes={"connection": connection, "metadata": metadata})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(engine: sa.Engine) -> None:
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
            doing = "a migration failed, and nothing was changed"
            command.upgrade(config_for(connection), "heads")
            connection.commit()
    except (sa.exc.DBAPIError, OSError) as error:
        raise SettingsError(f"APP_DATABASE_URL: {doing}: {reason_for(error)}") from None
    except CommandError as error:
        raise SettingsError(f"APP_DATABASE_URL: its schema is newer than us ({error})") from None
    finally:
        engine.dispose()
