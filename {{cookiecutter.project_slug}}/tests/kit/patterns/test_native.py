import asyncio
from contextlib import suppress

import anyio
import pytest

from my_service.kit.concurrency.deadlines import BudgetExceeded, budget, stop_if_late, time_left
from my_service.kit.concurrency.native import run_native

from ..support.foreign import asyncio_library
from ..support.sweep import run_virtually, sweep


def test_a_library_that_cleans_up_the_asyncio_way_leaves_nothing_at_any_cancellation_point():
    async def scenario(leases):
        async def tool():
            with leases.hold():
                await asyncio.sleep(30)
            return "done"

        return await run_native(asyncio_library, tool)

    sweep(scenario, "asyncio", expect="done")


def test_it_sees_the_callers_deadline_and_its_cleanup_may_still_make_calls():
    seen = []

    async def work():
        seen.append(time_left())
        try:
            await asyncio.sleep(30)
        finally:
            await stop_if_late()
            seen.append("cleaned up")

    async def main():
        with pytest.raises(BudgetExceeded), budget(5, "job"):
            await run_native(work)

    run_virtually(main, "asyncio")
    assert seen == [5, "cleaned up"]


def test_code_that_ignores_one_cancellation_gets_another():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(30)
        await asyncio.sleep(30)

    async def main():
        with anyio.move_on_after(1):
            await run_native(stubborn)
        return anyio.current_time()

    assert run_virtually(main, "asyncio") == 2


def test_results_and_errors_reach_the_caller(backend):
    async def divide(by):
        return 6 / by

    async def main():
        with pytest.raises(ZeroDivisionError):
            await run_native(divide, 0)
        return await run_native(divide, 2)

    assert run_virtually(main, backend) == 3
