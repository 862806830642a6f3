"""DBOS: the queue of runs, and their recovery. Its calls block, so they go to threads."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, WorkflowStatus

from ..concurrency.cleanup import bounded_cleanup
from ..runtime.environment import SettingsError
from ..runtime.settings import KitSettings
from .database import reason_for
from .runner import Runner
from .runs import Backlog

T = TypeVar("T")

_APPLICATION = "service"
_QUEUE, _SPARE_QUEUE = "runs", "spare"
# DBOS resumes only workflows of its own application version, which by default is a hash of the
# code. A fixed version lets each deploy pick up the last one's runs.
_VERSION = "1"
# A run that has brought down, or been caught in, this many restarts is given up.
_RECOVERIES = 50
_SLOT_IS_FREE_AFTER = 0.02  # DBOS first records that the workflow has ended.
_LAUNCH_LOCK = 0xDB05
# Some of DBOS's log messages hold a traceback. Its frames are cut, and the error's line is kept.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)*")
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


class Engine:
    def __init__(self, client: DBOSClient, concurrency: int, wake: Callable[[], None]) -> None:
        self._client, self._concurrency = client, concurrency
        self.wake = wake
        """Look at the queues now, and not at their next poll."""

    def enqueue(self, connection: sa.Connection, workflow: str, ahead: Backlog) -> None:
        """A caller with few runs goes round others' backlog, to slots that are kept for that."""
        slots = self._concurrency
        goes_round = ahead.others >= slots and ahead.own < _spare_slots(slots)
        self._client.enqueue_in_transaction(
            connection,
            {
                "queue_name": _SPARE_QUEUE if goes_round else _QUEUE,
                "workflow_name": "run",
                "workflow_id": workflow,
                "app_version": _VERSION,
                "priority": ahead.next_place,
            },
            workflow,
        )

    async def pending(self) -> dict[str, str]:
        """Each workflow that has been started, and the replica that took it."""
        return {each.workflow_id: each.executor_id or "" for each in await self._list(["PENDING"])}

    async def ended(self) -> dict[str, bool]:
        """Each with whether DBOS has given it up as hopeless."""
        found = await self._list(_ENDED, 500)
        return {each.workflow_id: each.status == _ENDED[-1] for each in found}

    async def newest_queued(self) -> set[str]:
        return {each.workflow_id for each in await self._list(["ENQUEUED"], 200)}

    async def recover(self, replicas: Collection[str]) -> None:
        await _in_thread(partial(DBOS.recover_workflows, list(replicas)))
        self.wake()

    async def resume(self, workflow: str) -> None:
        await _in_thread(partial(self._client.resume_workflow, workflow, queue_name=_QUEUE))
        self.wake()

    async def forget(self, workflows: Collection[str]) -> None:
        await _in_thread(partial(self._client.delete_workflows, list(workflows)))

    async def _list(self, statuses: list[str], limit: int | None = None) -> list[WorkflowStatus]:
        listing = partial(self._client.list_workflows, load_input=False, load_output=False)
        return await _in_thread(
            partial(listing, status=statuses, name="run", limit=limit, sort_desc=True)
        )


def _spare_slots(concurrency: int) -> int:
    return max(1, concurrency // 4)


async def _in_thread(fn: Callable[[], T]) -> T:
    """Not one of anyio's shared threads, which `def` routes may all have taken."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=limiter)


def _quieten(record: logging.LogRecord) -> bool:
    """DBOS logs a traceback for each retry in an outage, and a warning for each stopped run."""
    record.exc_info = None
    record.msg, record.args = _TRACEBACK.sub("", record.getMessage()).partition("\n")[0], None
    return not record.msg.startswith(("Asyncio task cancelled", "DBOS failed to launch"))


async def _launch(own: sa.Engine) -> None:
    try:
        connection = await _in_thread(own.connect)
        try:
            # One replica at a time. DBOS's own lock on its migrations is a session's, which
            # PgBouncer loses. We poll, because a statement that waited would hold up its indexes.
            while not await _in_thread(partial(_try_to_lock, connection)):  # noqa: ASYNC110
                await anyio.sleep(0.1)
            # This blocks, but it must be here: DBOS runs workflows on its caller's event loop.
            DBOS.launch()
        finally:
            with bounded_cleanup(1, "the launch lock"):
                await _in_thread(connection.close)
    except sa.exc.DBAPIError as error:
        detail = f"cannot set up the schema `dbos`: {reason_for(error)}"
        raise SettingsError(f"APP_DATABASE_URL: {detail}") from None


def _try_to_lock(connection: sa.Connection) -> bool:
    if connection.dialect.name != "postgresql":
        return True
    if not connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_LAUNCH_LOCK))):
        connection.rollback()
        return False
    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5min'")
    return True


@asynccontextmanager
async def open_engine(
    upkeeps: sa.Engine, own: sa.Engine, runner: Runner, replica: str, settings: KitSettings
) -> AsyncIterator[Engine]:
    """`upkeeps` is the pool for our questions to DBOS. `own` is for DBOS's threads."""
    logger = logging.getLogger("dbos")
    # DBOS adds a handler that writes straight to stderr, unless its logger has one already.
    logger.addHandler(logging.NullHandler())
    logger.addFilter(_quieten)
    serializer = DBOSPortableJSONSerializer()  # The default is pickle.
    config: DBOSConfig = {
        "name": _APPLICATION,
        "application_version": _VERSION,
        "executor_id": replica,
        "system_database_url": own.url.render_as_string(),
        "system_database_engine": own,
        "serializer": serializer,
        "use_listen_notify": False,
        # Short, because closing DBOS waits for one of these intervals to pass.
        "notification_listener_polling_interval_sec": 0.1,
        "log_level": "WARNING",
    }

    concurrency = settings.run_concurrency

    def wake() -> None:
        if runner.drain.draining:  # A timer may call this after DBOS has been closed below.
            return
        DBOS.wake_queue(_QUEUE)
        if settings.has_several_callers:
            DBOS.wake_queue(_SPARE_QUEUE)

    @DBOS.workflow(name="run", max_recovery_attempts=_RECOVERIES)
    async def run(workflow: str) -> None:
        await runner.execute(workflow)
        asyncio.get_running_loop().call_later(_SLOT_IS_FREE_AFTER, wake)

    DBOS(config=config)
    try:
        await _launch(own)
        for queue, slots in ((_QUEUE, concurrency), (_SPARE_QUEUE, _spare_slots(concurrency))):
            await DBOS.register_queue_async(
                queue, worker_concurrency=slots, polling_interval_sec=0.5
            )
        client = partial(
            DBOSClient,
            system_database_engine=upkeeps,
            serializer=serializer,
            application_name=_APPLICATION,
            retry_connection_errors=False,
        )
        yield Engine(await _in_thread(client), concurrency, wake)
    finally:
        runner.drain.cancel()
        with bounded_cleanup(1, "the workflow engine"):
            await runner.drain.wait_idle()
            await _in_thread(partial(DBOS.destroy, destroy_registry=True))
