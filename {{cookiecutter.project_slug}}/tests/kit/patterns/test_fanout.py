import math

import anyio
import pytest

from my_service.kit.concurrency.fanout import fan_out, fan_out_settled

from ..support.sweep import run_virtually


async def nap(seconds):
    await anyio.sleep(abs(seconds))
    if seconds < 0:
        raise ValueError(seconds)
    return seconds


def test_items_run_side_by_side_and_come_back_in_order(backend):
    async def main():
        began = anyio.current_time()
        assert await fan_out(nap, iter([3, 1, 2]), limit=3) == [3, 1, 2]
        assert anyio.current_time() - began == pytest.approx(3)
        assert await fan_out(nap, [], limit=1) == []

    run_virtually(main, backend)


def test_the_first_failure_cancels_the_rest_and_starts_no_more(backend):
    started = []

    async def note(seconds):
        started.append(seconds)
        await nap(seconds)

    async def main():
        began = anyio.current_time()
        with pytest.raises(ValueError, match="-1"):
            await fan_out(note, [100, -1, 5], limit=2)
        assert anyio.current_time() - began == pytest.approx(1)

    run_virtually(main, backend)
    assert sorted(started) == [-1, 100]


def test_settled_keeps_each_failure_in_its_place(backend):
    first, second = run_virtually(lambda: fan_out_settled(nap, [-1, 2], limit=2), backend)
    assert (type(first), second) == (ValueError, 2)


def test_a_hundred_thousand_items_never_have_more_tasks_than_the_limit(backend):
    async def main():
        before, counts = len(anyio.get_running_tasks()), []

        async def double(number):
            if number % 500 == 0:
                counts.append(len(anyio.get_running_tasks()) - before)
            return number * 2

        assert await fan_out(double, range(100_000), limit=50) == list(range(0, 200_000, 2))
        assert max(counts) <= 50

    anyio.run(main, backend=backend)


def test_settled_does_not_hide_a_deadline_behind_a_failed_cleanup(backend):
    async def fail_in_cleanup(seconds):
        try:
            await anyio.sleep(seconds)
        finally:
            raise ValueError

    async def main():
        with anyio.fail_after(1):
            await fan_out_settled(fail_in_cleanup, [9], limit=math.inf)

    with pytest.raises(TimeoutError):
        run_virtually(main, backend)
