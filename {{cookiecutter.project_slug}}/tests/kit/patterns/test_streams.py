import time

import anyio
import pytest

from my_service.kit.concurrency.deadlines import BudgetExceeded, CallTimeout, budget, call_timeout
from my_service.kit.concurrency.streams import open_stream

pytestmark = pytest.mark.anyio


async def test_buffered_items_come_before_the_producers_error():
    async def produce(emit):
        await emit(1)
        await emit(2)
        with call_timeout(0, "slow"):
            await anyio.sleep_forever()

    seen = []
    async with open_stream(produce, buffer=5) as items:
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(CallTimeout):
            async for item in items:
                seen.append(item)
    assert seen == [1, 2]


async def test_the_buffer_bounds_the_producer_and_leaving_cancels_it():
    emitted, ended = [], []

    async def produce(emit):
        try:
            for number in range(100):
                await emit(number)
                emitted.append(number)
        finally:
            ended.append(True)

    async with open_stream(produce, buffer=3) as items:
        await anyio.wait_all_tasks_blocked()
        assert emitted == [0, 1, 2]
        assert await items.take_all() == [0, 1, 2]
    assert ended
    assert len(emitted) <= 6


async def test_the_end_is_an_empty_batch_and_the_result_is_kept():
    async def produce(emit):
        await emit("a")
        return "result"

    async with open_stream(produce, buffer=1) as items:
        assert [await items.take_all(), await items.take_all()] == [["a"], []]
    assert items.result == "result"


async def test_the_consumers_own_error_comes_out_bare():
    with pytest.raises(KeyError):
        async with open_stream(lambda emit: anyio.sleep_forever(), buffer=1):
            raise KeyError


async def test_a_producer_that_never_waits_still_lets_others_run():
    async def produce(emit):
        for _ in range(1_000_000):
            await emit(0)

    async with open_stream(produce, buffer=1_000_000) as items:
        assert len(await items.take_all()) < 2000


async def test_an_error_that_nobody_read_is_logged(caplog):
    async def produce(emit):
        raise ValueError("unread")

    async with open_stream(produce, buffer=1):
        await anyio.wait_all_tasks_blocked()
    assert "unread" in caplog.text


async def test_a_producer_that_only_computes_is_read_as_it_goes_and_is_stopped():
    made, made_before_the_first = [], []

    async def produce(emit):
        for number in range(300):
            until = time.monotonic() + 0.01
            while time.monotonic() < until:
                pass
            made.append(number)
            await emit(number)

    with pytest.raises(BudgetExceeded), budget(0.2, "job"):
        async with open_stream(produce, buffer=1000) as items:
            async for _ in items:
                made_before_the_first.append(len(made))
    assert made_before_the_first[0] <= 4
    assert len(made) <= 25


async def test_a_cancelled_producer_never_passes_emit():
    async def produce(emit):
        await emit(1)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await emit(2)

    async with open_stream(produce, buffer=9) as items:
        assert [item async for item in items] == [1]
