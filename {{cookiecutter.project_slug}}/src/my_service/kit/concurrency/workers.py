"""What replaces fire-and-forget: a bounded queue whose jobs have an owner.

It is not durable. Jobs live in memory, and a crash loses them.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVarTuple

import anyio

from .arguments import check_duration, check_limit
from .deadlines import call_timeout
from .grace import cancel_once
from .unwrap import stray_cancellation_fails, unwrap_single

Args = TypeVarTuple("Args")
_Job = tuple[str, Callable[[], Awaitable[object]], Context]

log = logging.getLogger(__name__)


class QueueFull(Exception):
    """The job was not accepted. The caller decides whether to drop it or refuse its own work."""


class Jobs:
    def __init__(self, backlog: int, job_timeout: float, carry: Sequence[ContextVar[Any]]) -> None:
        self.unfinished = 0
        self._timeout, self._carry = job_timeout, carry
        self._send, self._receive = anyio.create_memory_object_stream[_Job](backlog)

    def submit(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Queue `fn(*args)` without waiting. Raises `QueueFull` if full or closing."""
        name = getattr(fn, "__qualname__", "job")
        try:
            self._send.send_nowait((name, partial(fn, *args), copy_context()))
        except (anyio.WouldBlock, anyio.ClosedResourceError):
            raise QueueFull(f"no room for {name}") from None
        self.unfinished += 1

    async def _work(self) -> None:
        async for name, job, submitter in self._receive:
            carried = [each.set(submitter[each]) for each in self._carry if each in submitter]
            try:
                with call_timeout(self._timeout, name), stray_cancellation_fails(), unwrap_single():
                    await job()
            except Exception as error:
                log.warning("job %s failed", name, exc_info=error)
            self.unfinished -= 1
            for token in carried:
                token.var.reset(token)


def open_workers(
    *,
    limit: int = 4,
    backlog: int = 1000,
    job_timeout: float = 30,
    drain_timeout: float = 3,
    carry: Sequence[ContextVar[Any]] = (),
) -> AbstractAsyncContextManager[Jobs]:
    """Run jobs in the background, `limit` at a time. Open it once, and `submit` from anywhere.

    At most `backlog` jobs wait, and then `submit` raises `QueueFull`. A job is cancelled after
    `job_timeout`. Its failure is logged, and never reaches the submitter or the other jobs. It is
    free of its submitter's deadlines, and sees only the context variables in `carry`.

    Leaving the block gives the jobs `drain_timeout`. Any that are left are cancelled or dropped,
    with a warning. If the block raises or is cancelled, that happens at once.
    """
    check_limit(limit, "limit")
    check_limit(backlog, "backlog")
    check_duration(job_timeout)
    check_duration(drain_timeout)
    return _open(partial(Jobs, backlog, job_timeout, carry), limit, drain_timeout)


@asynccontextmanager
async def _open(create: Callable[[], Jobs], limit: int, drain: float) -> AsyncIterator[Jobs]:
    jobs = create()
    try:
        with jobs._send, jobs._receive, unwrap_single():
            async with anyio.create_task_group() as group:
                for _ in range(limit):
                    group.start_soon(jobs._work)
                with cancel_once():
                    yield jobs
                jobs._send.close()
                group.cancel_scope.deadline = anyio.current_time() + drain
    finally:
        if jobs.unfinished:
            log.warning("%d unfinished jobs were dropped", jobs.unfinished)
