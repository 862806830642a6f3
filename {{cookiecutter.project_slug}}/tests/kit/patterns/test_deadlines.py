import math
import time

import anyio
import pytest

from my_service.kit.concurrency.deadlines import (
    BudgetExceeded,
    CallTimeout,
    budget,
    call_timeout,
    paused_call_timeouts,
    stop_if_late,
    time_left,
)

from ..support.sweep import run_virtually


@pytest.mark.parametrize(
    ("outer", "inner", "error", "name"),
    [(5, 1, CallTimeout, "call"), (1, 5, BudgetExceeded, "job"), (2, 2, BudgetExceeded, "job")],
)
def test_the_earliest_deadline_names_itself_and_the_budget_wins_a_tie(
    backend, outer, inner, error, name
):
    async def main():
        began = anyio.current_time()
        with pytest.raises(error) as caught, budget(outer, "job"), call_timeout(inner, "call"):
            await anyio.sleep_forever()
        assert caught.value.name == name
        assert anyio.current_time() - began == pytest.approx(min(outer, inner))

    run_virtually(main, backend)


def test_a_retry_loop_cannot_eat_the_budget(backend):
    attempts = []

    async def main():
        with budget(2.5, "job"):
            while True:
                try:
                    with call_timeout(1, "call"):
                        await anyio.sleep_forever()
                except TimeoutError as error:
                    attempts.append(error)

    with pytest.raises(BudgetExceeded):
        run_virtually(main, backend)
    assert len(attempts) == 2


def test_a_deadline_raises_only_for_itself(backend):
    async def main():
        with call_timeout(9, "fine"):
            await anyio.sleep(1)
        with anyio.move_on_after(1) as outer, call_timeout(9, "call"):
            await anyio.sleep_forever()
        assert outer.cancelled_caught
        with pytest.raises(TimeoutError) as caught, budget(9, "job"), anyio.fail_after(1):
            await anyio.sleep_forever()
        assert type(caught.value) is TimeoutError

    run_virtually(main, backend)


def test_time_left_follows_the_nearest_deadline_and_stops_at_a_shield(backend):
    async def main():
        assert time_left() == math.inf
        with budget(5, "job"), call_timeout(9, "call"):
            await anyio.sleep(1)
            assert time_left() == pytest.approx(4)
            with anyio.move_on_after(60, shield=True):
                await anyio.sleep(10)
                assert time_left() == pytest.approx(50)

    run_virtually(main, backend)


def test_a_pause_stops_call_timeouts_but_not_the_budget(backend):
    async def main():
        began = anyio.current_time()
        with pytest.raises(CallTimeout), call_timeout(1, "call"):
            with paused_call_timeouts():
                await anyio.sleep(10)
            await anyio.sleep_forever()
        assert anyio.current_time() - began == pytest.approx(11)
        with pytest.raises(BudgetExceeded), budget(1, "job"), paused_call_timeouts():
            await anyio.sleep(10)

    run_virtually(main, backend)


def test_restart_makes_an_idle_timeout(backend):
    async def main():
        with pytest.raises(CallTimeout), call_timeout(1, "idle") as idle:
            for _ in range(5):
                await anyio.sleep(0.9)
                idle.restart()
            last = anyio.current_time()
            await anyio.sleep_forever()
        assert 1 <= anyio.current_time() - last <= 1.03

    run_virtually(main, backend)


def test_nothing_starts_after_a_stall_that_outlasted_the_deadline(backend):
    async def main():
        with budget(0.01, "job"):
            time.sleep(0.03)  # noqa: ASYNC251
            await stop_if_late()
            pytest.fail("went on after the deadline")

    with pytest.raises(BudgetExceeded):
        anyio.run(main, backend=backend)


def test_the_budget_wins_when_both_are_due_and_only_one_timer_has_fired(backend):
    async def main():
        with budget(0.05, "job"), call_timeout(0.01, "call"):
            try:
                await anyio.sleep_forever()
            finally:
                time.sleep(0.06)  # noqa: ASYNC251

    with pytest.raises(BudgetExceeded):
        anyio.run(main, backend=backend)


def test_time_left_works_in_a_thread(backend):
    async def main():
        assert await anyio.to_thread.run_sync(time_left) == math.inf
        with budget(60, "job"), call_timeout(30, "call"):
            assert 20 < await anyio.to_thread.run_sync(time_left) <= 30

    anyio.run(main, backend=backend)
