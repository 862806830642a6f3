"""On asyncio, awaiting a cancelled future raises `CancelledError` in a task that was not."""

import asyncio

import anyio
import pytest

from my_service.kit.concurrency.fanout import fan_out, fan_out_settled
from my_service.kit.concurrency.streams import open_stream
from my_service.kit.concurrency.workers import open_workers

pytestmark = pytest.mark.anyio


@pytest.fixture
def backend():
    return "asyncio"


async def stray(*_):
    future = asyncio.Future()
    future.cancel()
    await future


async def test_it_is_an_error_in_a_fan_out_or_a_stream():
    with pytest.raises(RuntimeError, match="had been cancelled"):
        await fan_out(stray, [1], limit=1)
    assert type((await fan_out_settled(stray, [1], limit=1))[0]) is RuntimeError
    with pytest.raises(RuntimeError, match="had been cancelled"):
        async with open_stream(stray, buffer=1) as items:
            await items.take_all()


async def test_it_fails_only_its_own_job(caplog):
    async with open_workers() as jobs:
        jobs.submit(stray)
        await anyio.wait_all_tasks_blocked()
    assert jobs.unfinished == 0
    assert "job stray failed" in caplog.text


async def test_a_native_cancellation_still_propagates():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):  # noqa: TID251
            await fan_out_settled(anyio.sleep, [60], limit=1)
