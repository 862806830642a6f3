"""DBOS: the queue of runs, and their recovery. Its calls block, so they go to threads."""

import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, WorkflowStatus

from ..concurrency.cleanup import bounded_cleanup
from .runner import Runner

T = TypeVar("T")

_APPLICATION = "service"
_QUEUE = "runs"
# DBOS resumes only workflows of its own application version, which by default is a hash of the
# code. A fixed version lets each deploy pick up the last one's runs.
_VERSION = "1"
# A run that has brought down, or been caught in, this many restarts is given up.
_RECOVERIES = 50
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


class Engine:
    def __init__(self, client: DBOSClient) -> None:
        self._client = client

    def enqueue(self, connection: sa.Connection, workflow: str) -> None:
        self._client.enqueue_in_transaction(
            connection,
            {
                "queue_name": _QUEUE,
                "workflow_name": "run",
                "workflow_id": workflow,
                "app_version": _VERSION,
            },
            workflow,
        )

    def wake(self) -> None:
        DBOS.wake_queue(_QUEUE)

    async def pending(self) -> dict[str, str]:
        """Each workflow that has been started, and the replica that took it."""
        return {each.workflow_id: each.executor_id or "" for each in await self._list(["PENDING"])}

    async def ended(self) -> set[str]:
        return {each.workflow_id for each in await self._list(_ENDED, 500)}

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


async def _in_thread(fn: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(fn, abandon_on_cancel=True)


def _quieten(record: logging.LogRecord) -> bool:
    """DBOS logs a traceback for each retry in an outage, and a warning for each stopped run."""
    record.exc_info = None
    record.msg, record.args = record.getMessage().partition("\n")[0], None
    return not record.msg.startswith("Asyncio task cancelled")


@asynccontextmanager
async def open_engine(
    shared: sa.Engine, own: sa.Engine, runner: Runner, replica: str, concurrency: int
) -> AsyncIterator[Engine]:
    """`shared` is the service's pool, for the outbox. `own` is for DBOS's threads."""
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

    @DBOS.workflow(name="run", max_recovery_attempts=_RECOVERIES)
    async def run(workflow: str) -> None:
        await runner.execute(workflow)
        DBOS.wake_queue(_QUEUE)

    DBOS(config=config)
    try:
        # This blocks, but it must be called here: DBOS runs workflows on its caller's event loop.
        DBOS.launch()
        await DBOS.register_queue_async(
            _QUEUE, worker_concurrency=concurrency, polling_interval_sec=0.5
        )
        client = partial(
            DBOSClient,
            system_database_engine=shared,
            serializer=serializer,
            application_name=_APPLICATION,
            retry_connection_errors=False,
        )
        yield Engine(await _in_thread(client))
    finally:
        runner.drain.cancel()
        with bounded_cleanup(1, "the workflow engine"):
            await runner.drain.wait_idle()
            await _in_thread(partial(DBOS.destroy, destroy_registry=True))
