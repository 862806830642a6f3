"""Open the database and the workflow engine, and close them so that runs are handed over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import cast

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent
from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.signals import Stop
from ..concurrency.unwrap import unwrap_single
from ..runtime.settings import Settings
from ..telemetry import metrics
from . import migrations, upkeep
from .database import Database, Unavailable, create_engine, new_id
from .engine import Engine, open_engine
from .runner import Runner
from .stored_turns import StoredTurns

# DBOS's own statements include its migrations, and nobody is waiting on them.
_ENGINE_TIMEOUT = 30


@dataclass(frozen=True)
class Storage:
    database: Database
    engine: Engine
    runner: Runner
    turns: StoredTurns
    settings: Settings


@asynccontextmanager
async def open_storage(settings: Settings, agent: Agent, stop: Stop) -> AsyncIterator[Storage]:
    url, timeout, replica = settings.database_url, settings.database_timeout, new_id()
    shared = await anyio.to_thread.run_sync(create_engine, url, timeout, timeout)
    own = await anyio.to_thread.run_sync(create_engine, url, _ENGINE_TIMEOUT, timeout)
    await anyio.to_thread.run_sync(migrations.upgrade, own)
    database = Database(shared, timeout)
    metrics.pool_use.labels("database").set_function(cast(sa.QueuePool, shared.pool).checkedout)
    runner = Runner(database, agent, settings.run_budget)
    turns = StoredTurns(database, replica, settings.max_body_bytes)
    await database.insist(upkeep.beat, replica)
    try:
        with unwrap_single():
            async with (
                open_engine(shared, own, runner, replica, settings.run_concurrency) as engine,
                anyio.create_task_group() as group,
            ):
                keeper = upkeep.Upkeep(database, engine, runner, turns, settings.replica_timeout)
                group.start_soon(stop.supervise, "upkeep", keeper.run)
                group.start_soon(stop.supervise, "run watch", runner.stop_revoked)
                yield Storage(database, engine, runner, turns, settings)
                group.cancel_scope.cancel()
    finally:
        # Without its row, the other replicas take over this one's runs at once.
        with bounded_cleanup(0.3, "the database"), suppress(Unavailable):
            await database.run(upkeep.leave, replica)
            for pool in (shared, own):
                await anyio.to_thread.run_sync(pool.dispose, abandon_on_cancel=True)
