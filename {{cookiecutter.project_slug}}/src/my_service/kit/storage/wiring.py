"""Open the database and the workflow engine, and close them so that runs are handed over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import anyio
import sqlalchemy as sa

from ..agent.contract import Agent
from ..agent.foreign import with_the_deadline
from ..agent.routes import Chats
from ..concurrency.cleanup import bounded_cleanup
from ..concurrency.periodic import every
from ..runtime.lifespan import Runtime
from ..runtime.settings import KitSettings
from ..telemetry import metrics
from ..web.access import key_id
from . import migrations, owners, runs, upkeep
from .connecting import create_engine
from .database import Database, Unavailable, new_id
from .engine import Engine, open_engine
from .runner import Runner
from .steps import DatabaseShelf
from .stored_turns import StoredTurns
from .watch import Watch

# The statement timeout for DBOS's connections. It is long because they also run migrations, and
# no request is waiting on them.
_ENGINE_TIMEOUT = 30


@dataclass(frozen=True)
class Storage:
    database: Database
    engine: Engine
    runner: Runner
    watch: Watch
    settings: KitSettings
    key_ids: dict[str, list[str]]
    """Of each named caller's keys."""


async def open_storage(
    runtime: Runtime[KitSettings], agent: Agent, own_migrations: Path | None = None
) -> Storage:
    """Migrate the database, and serve the agent's chats, conversations and runs until shutdown.

    Raises `SettingsError` if the database cannot be opened or migrated.
    """
    settings, replica = runtime.settings, new_id()
    url, timeout = settings.database_url, settings.database_timeout
    turn = anyio.Lock(fast_acquire=True) if url.startswith("sqlite") else None

    async def open_pool(name: str, size: int) -> Database:
        pool = await anyio.to_thread.run_sync(create_engine, url, timeout, timeout, size)
        metrics.pool_use.labels(name).set_function(cast(sa.QueuePool, pool.pool).checkedout)
        return Database(pool, timeout, turn)

    # Requests cannot take the connections of runs, and neither can take the heartbeat's.
    database = await open_pool("database", 8)
    for_runs, for_upkeep = await open_pool("runs", 4), await open_pool("upkeep", 1)
    own = await anyio.to_thread.run_sync(create_engine, url, _ENGINE_TIMEOUT, timeout, 6)
    await anyio.to_thread.run_sync(migrations.upgrade, own, own_migrations)
    pools = [database.engine, for_runs.engine, for_upkeep.engine, own]
    await runtime.enter(_as_a_replica(for_upkeep, replica, pools))

    key_ids = {name: [*map(key_id, keys)] for name, keys in settings.keys_by_name().items()}
    if key_ids:
        await anyio.to_thread.run_sync(_adopt, own, key_ids)
        # A replica with the old settings may go on writing under a key's id, until it is replaced.
        adopt = partial(database.run, owners.adopt, key_ids)
        await runtime.start("adoption", partial(every, 10, adopt, timeout=10))

    watch = Watch(database)
    runner = Runner(for_runs, with_the_deadline(agent), runtime, watch)
    runtime.on_drain(runner.wait_for_effects)
    engine = await runtime.enter(open_engine(for_upkeep.engine, own, runner, replica, settings))
    turns = StoredTurns(database, replica, settings.max_body_bytes, settings.max_history_chars)
    keeper = upkeep.Upkeep(for_upkeep, engine, runner, turns, settings)
    await runtime.start("upkeep", keeper.run)
    await runtime.start("run watch", runner.stop_revoked)
    await runtime.start("readers' poll", watch.run)
    await runtime.enter(_waking_at_shutdown(runtime, watch))
    if settings.run_retention is not None:
        await runtime.every(60, partial(_forget_old_runs, database, settings.run_retention))

    runtime.provide(Chats(agent, DatabaseShelf(database, key_ids), turns.continuing))
    return runtime.provide(Storage(database, engine, runner, watch, settings, key_ids))


async def _forget_old_runs(database: Database, older_than: float) -> None:
    with anyio.move_on_after(10):  # Shutdown waits for this. The next round does the rest.
        while await database.run(runs.forget_ended, older_than):  # noqa: ASYNC110
            await anyio.sleep(0.05)  # Leave the database to others.


@asynccontextmanager
async def _waking_at_shutdown(runtime: Runtime[KitSettings], watch: Watch) -> AsyncIterator[None]:
    with runtime.drain.on_wind_down(watch.wake_readers):
        yield


def _adopt(engine: sa.Engine, key_ids: dict[str, list[str]]) -> None:
    """With no request's time limit, because the first time there may be many rows."""
    with engine.begin() as connection:
        owners.adopt(connection, key_ids)


@asynccontextmanager
async def _as_a_replica(
    database: Database, replica: str, pools: list[sa.Engine]
) -> AsyncIterator[None]:
    await database.insist(upkeep.beat, replica)
    try:
        yield
    finally:
        # Once this replica's row has gone, the others take over its runs without waiting.
        with bounded_cleanup(0.3, "the database"), suppress(Unavailable):
            await database.run(upkeep.leave, replica)
            for pool in pools:
                await anyio.to_thread.run_sync(pool.dispose, abandon_on_cancel=True)
