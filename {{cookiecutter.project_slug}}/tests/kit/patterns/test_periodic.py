import threading
import uuid
from functools import partial

import anyio
import pytest

from my_service.kit import budget, every
from my_service.kit.concurrency.drain import Drain

pytestmark = pytest.mark.anyio


async def test_a_round_that_fails_or_hangs_is_logged_and_the_next_one_runs(caplog):
    rounds = []

    async def job():
        rounds.append(anyio.current_time())
        if len(rounds) == 1:
            raise KeyError("a bug")
        if len(rounds) == 3:
            scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await every(0.05, job, timeout=0.05)
    assert [type(each.exc_info[1]).__name__ for each in caplog.records] == [
        "KeyError",
        "CallTimeout",
    ]
    assert rounds[1] - rounds[0] > 0.045


async def test_rounds_never_overlap_and_shutdown_waits_for_the_last():
    drain, steps = Drain(), []

    async def job():
        steps.append("began")
        drain.draining = len(steps) > 4
        await anyio.sleep(0.03)
        steps.append("ended")

    async with anyio.create_task_group() as group:
        group.start_soon(lambda: every(0.001, job, timeout=5, drain=drain))
        while not drain.draining:  # noqa: ASYNC110
            await anyio.sleep(0.001)
        await drain.wait_idle()
        assert steps == ["began", "ended"] * 3
        await anyio.sleep(0.02)
        group.cancel_scope.cancel()
    assert len(steps) == 6


async def test_a_budget_that_can_never_take_effect_is_a_warning_once(caplog):
    name = f"the import {uuid.uuid4()}"
    with budget(120, "the outer job"):
        for _ in range(2):
            with budget(120, "one that fits"), budget(600, name):
                pass
        with anyio.CancelScope(shield=True), budget(600, "one behind a shield"):
            await anyio.lowlevel.checkpoint()
    assert [each.getMessage()[:34] for each in caplog.records] == [
        "the budget of 600 s for the import"
    ]


async def test_a_plain_function_runs_in_a_thread():
    threads = []
    with anyio.CancelScope() as scope:
        stop = partial(anyio.from_thread.run_sync, scope.cancel)
        await every(5, lambda: (threads.append(threading.current_thread()), stop()))
    assert threads != [threading.current_thread()]


async def test_a_round_may_take_longer_than_the_period(caplog):
    with anyio.CancelScope() as scope:

        async def job():
            await anyio.sleep(0.05)
            scope.cancel()

        scope.deadline = anyio.current_time() + 5
        await every(0.01, job)
    assert not caplog.records
