from contextvars import ContextVar

import anyio
import pytest

from my_service.kit.concurrency.deadlines import budget
from my_service.kit.concurrency.workers import QueueFull, open_workers

from ..support.sweep import run_virtually


def test_jobs_outlive_their_submitter_and_see_only_what_is_carried(backend):
    carried, private = ContextVar("carried", default=None), ContextVar("private", default=None)
    seen = []

    async def job():
        await anyio.sleep(2)
        seen.append((carried.get(), private.get()))

    async def main():
        async with open_workers(carry=[carried]) as jobs:
            carried.set("id"), private.set("secret")
            with budget(1, "request"):
                jobs.submit(job)

    run_virtually(main, backend)
    assert seen == [("id", None)]


def test_a_failure_or_timeout_is_logged_at_once_and_the_next_job_runs(backend, caplog):
    async def broken():
        raise ValueError("boom")

    async def main():
        async with open_workers(limit=1, job_timeout=1) as jobs:
            done = anyio.Event()

            async def last():
                done.set()

            for job in (broken, anyio.sleep_forever, last):
                jobs.submit(job)
            await done.wait()
            assert "boom" in caplog.text
            assert "timed out after 1 s" in caplog.text

    run_virtually(main, backend)


def test_the_queue_and_the_drain_are_bounded(backend, caplog):
    async def main():
        began = anyio.current_time()
        async with open_workers(limit=1, backlog=2, drain_timeout=3) as jobs:
            jobs.submit(anyio.sleep, 2)
            jobs.submit(anyio.sleep, 2)
            with pytest.raises(QueueFull):
                jobs.submit(anyio.sleep, 2)
        assert anyio.current_time() - began == pytest.approx(3)
        with pytest.raises(QueueFull):
            jobs.submit(anyio.sleep, 2)

    run_virtually(main, backend)
    assert "1 unfinished jobs were dropped" in caplog.text
