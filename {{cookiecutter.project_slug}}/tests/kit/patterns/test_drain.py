import anyio
import pytest

from my_service.kit.concurrency.drain import Drain, Overloaded, ShuttingDown

from ..support.sweep import run_virtually


def test_it_limits_then_waits_then_cancels_then_refuses(backend):
    drain, outcomes = Drain(2), []

    async def request(seconds):
        try:
            with drain.admit():
                await anyio.sleep(seconds)
            outcomes.append("done")
        except (Overloaded, ShuttingDown) as error:
            outcomes.append(type(error))

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(request, 1)
            group.start_soon(request, 100)
            await anyio.sleep(0.1)
            await request(0)
            with pytest.raises(TimeoutError), anyio.fail_after(5):
                await drain.wait_idle()
            drain.cancel()
            await drain.wait_idle()
            assert drain.in_flight == 0
        await request(0)

    run_virtually(main, backend)
    assert outcomes == [Overloaded, "done", ShuttingDown, ShuttingDown]
