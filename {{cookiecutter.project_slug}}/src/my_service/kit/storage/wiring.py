"""Open the database and the workflow engine, and close them so that runs are handed over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent
from ..agent.foreign import stoppable
from ..agent.routes import Chats
from ..concurrency.cleanup import bounded_cleanup
from ..runtime.lifespan import Runtime
from ..runtime.settings import KitSettings
from ..telemetry import metrics
from . import migrations, upkeep
from .database import Database, Unavailable, create_engine, new_id
from .engine import Engine, open_engine
from .runner import Runner
from .steps import DatabaseShelf
from .stored_turns import StoredTurns

# The statement timeout for DBOS's connections. It is long because they also run migrations, and
# no request is waiting on them.
_ENGINE_TIMEOUT = 30


@dataclass(frozen=True)
class Storage:
    database: Database
    engine: Engine
    runner: Runner
    settings: KitSettings


async def open_storage(
    runtime: Runtime[KitSettings], agent: Agent, own_migrations: Path | None = None
) -> Storage:
    """Migrate the database, and serve the agent's chats, conversations and runs until shutdown.

    Raises `SettingsError` if the database cannot be opened or migrated.
    """
    settings, replica = runtime.settings, new_id()
    url, timeout = settings.database_url, settings.database_timeout
    shared = await anyio.to_thread.run_sync(create_engine, url, timeout, timeout)
    own = await anyio.to_thread.run_sync(create_engine, url, _ENGINE_TIMEOUT, timeout)
    await anyio.to_thread.run_sync(migrations.upgrade, own, own_migrations)
    database = Database(shared, timeout)
    metrics.pool_use.labels("database").set_function(cast(sa.QueuePool, shared.pool).checkedout)
    await runtime.enter(_as_a_replica(database, replica, own))

    runner = Runner(database, stoppable(agent), settings.run_budget, runtime.drain)
    runtime.on_drain(runner.wait_for_effects)
    engine = await runtime.enter(
        open_engine(shared, own, runner, replica, settings.run_concurrency)
    )
    turns = StoredTurns(database, replica, settings.max_body_bytes)
    keeper = upkeep.Upkeep(database, engine, runner, turns, settings.replica_timeout)
    await runtime.start("upkeep", keeper.run)
    await runtime.start("run watch", runner.stop_revoked)

    runtime.provide(Chats(agent, DatabaseShelf(database), turns.continuing))
    return runtime.provide(Storage(database, engine, runner, settings))


@asynccontextmanager
async def _as_a_replica(database: Database, replica: str, own: sa.Engine) -> AsyncIterator[None]:
    await database.insist(upkeep.beat, replica)
    try:
        yield
    finally:
        # Once this replica's row has gone, the others take over its runs without waiting.
        with bounded_cleanup(0.3, "the database"), suppress(Unavailable):
            await database.run(upkeep.leave, replica)
            for pool in (database.engine, own):
                await anyio.to_thread.run_sync(pool.dispose, abandon_on_cancel=True)
