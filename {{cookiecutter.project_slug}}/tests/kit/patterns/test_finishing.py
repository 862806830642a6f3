import asyncio

import anyio
import pytest

from my_service.kit.concurrency.deadlines import BudgetExceeded, budget, time_left
from my_service.kit.concurrency.drain import Drain, ShuttingDown
from my_service.kit.concurrency.finishing import run_to_end

from ..support.sweep import run_virtually, sweep


async def charge_then_record(steps):
    steps.append("charge")
    await anyio.sleep(0.5)
    steps.append("order")
    return "done"


def test_no_cancellation_point_separates_an_effect_from_its_record(backend):
    async def scenario(leases):
        steps = []
        try:
            await anyio.sleep(0.1)
            return await run_to_end(charge_then_record, steps)
        finally:
            assert steps in ([], ["charge", "order"])

    sweep(scenario, backend, expect="done")


def test_it_does_not_start_once_the_caller_is_cancelled(backend):
    async def main():
        steps = []
        with anyio.CancelScope() as scope:
            scope.cancel()
            await run_to_end(charge_then_record, steps)
        return steps

    assert run_virtually(main, backend) == []


def test_a_budget_bounds_it_and_a_plain_timeout_does_not(backend):
    async def endless():
        assert time_left() == pytest.approx(5)
        await anyio.sleep_forever()

    async def main():
        began = anyio.current_time()
        with pytest.raises(BudgetExceeded, match="job"), budget(5, "job"), anyio.move_on_after(1):
            await run_to_end(endless)
        return anyio.current_time() - began

    assert run_virtually(main, backend) == pytest.approx(5)


def test_shutdown_stops_it(backend):
    async def main():
        drain = Drain()

        async def request():
            with pytest.raises(ShuttingDown), drain.admit():
                await run_to_end(anyio.sleep_forever)

        async with anyio.create_task_group() as group:
            group.start_soon(request)
            await anyio.sleep(1)
            assert drain.in_flight == 1
            drain.cancel()
        return drain.in_flight

    assert run_virtually(main, backend) == 0


def test_asyncios_own_cancellation_waits_for_it_too():
    async def main():
        steps = []
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.1):  # noqa: TID251
                await run_to_end(charge_then_record, steps)
        return steps

    assert run_virtually(main, "asyncio") == ["charge", "order"]
