"""Cancel once, then insist. Only asyncio has a grace."""

import asyncio
import math
import threading
import time
from contextlib import suppress

import anyio
import pytest

from my_service.kit.concurrency.cleanup import bounded_cleanup
from my_service.kit.concurrency.deadlines import (
    BudgetExceeded,
    CallTimeout,
    budget,
    call_timeout,
    time_left,
)
from my_service.kit.concurrency.drain import Drain, ShuttingDown
from my_service.kit.concurrency.fanout import fan_out
from my_service.kit.concurrency.finishing import run_to_end
from my_service.kit.concurrency.grace import grace_of
from my_service.kit.concurrency.native import run_native
from my_service.kit.concurrency.streams import open_stream
from my_service.kit.concurrency.workers import open_workers
from my_service.kit.upstream.retries import Retrier

from ..support.sweep import Leases, run_virtually, sweep


async def holding(leases, work=anyio.sleep_forever):
    """As a library does it: with no shield, and with more than one await."""
    await leases.acquire()
    try:
        return await work()
    finally:
        await asyncio.sleep(0.01)
        await leases.release()


async def stubborn(_=None):
    """Swallows one cancellation, and hangs in its cleanup after the next."""
    try:
        with suppress(asyncio.CancelledError):
            await anyio.sleep_forever()
        await anyio.sleep_forever()
    finally:
        await anyio.sleep_forever()


def in_a_timeout(work):
    async def layer():
        with call_timeout(1.005, "call"):  # It falls due in the middle of the cleanup.
            await work()

    return layer


def in_a_fan_out(work):
    return lambda: fan_out(lambda _: work(), range(3), limit=3)


def in_a_producer(work):
    async def layer():
        async with open_stream(lambda emit: work(), buffer=1) as items:
            await items.take_all()

    return layer


def in_a_consumer(work):
    async def layer():
        async with open_stream(lambda emit: anyio.sleep_forever(), buffer=1):
            await work()

    return layer


def in_a_job(work):
    async def layer():
        async with open_workers(drain_timeout=math.inf, job_timeout=math.inf) as jobs:
            jobs.submit(work)

    return layer


def in_a_task_group(work):
    async def layer():
        async with anyio.create_task_group() as group:
            group.start_soon(run_native, work)

    return layer


def in_asyncios_task_group(work):
    async def layer():
        async with asyncio.TaskGroup() as group:
            group.create_task(work())

    return layer


async def by_budget(work):
    with pytest.raises(BudgetExceeded), budget(1, "job"):
        await work()


async def by_timeout(work):
    with pytest.raises(CallTimeout, match="outer"), call_timeout(1, "outer"):
        await work()


async def by_sibling(work):
    async def fail():
        await anyio.sleep(1)
        raise KeyError

    with pytest.raises(KeyError):
        await fan_out(lambda fn: fn(), [work, fail], limit=2)


async def by_consumer(work):
    async with open_stream(lambda emit: work(), buffer=1):
        await anyio.sleep(1)


async def by_drain(work):
    drain = Drain()
    asyncio.get_running_loop().call_later(1, drain.cancel)
    with pytest.raises(ShuttingDown), drain.admit():
        await work()


LAYERS = [in_a_timeout, in_a_fan_out, in_a_producer, in_a_consumer, in_a_job, in_a_task_group]
STOPS = [by_budget, by_timeout, by_sibling, by_consumer, by_drain]


def seconds_taken(work):
    async def main():
        await work()
        return anyio.current_time()

    return run_virtually(main, "asyncio")


@pytest.mark.parametrize("stop", STOPS)
def test_cleanup_finishes_at_every_depth_and_the_block_ends_with_it(stop):
    for outer in LAYERS:
        for inner in LAYERS:
            leases = Leases()

            def held(work, leases=leases):
                return lambda: holding(leases, work)

            work = held(outer(held(inner(held(anyio.sleep_forever)))))
            assert seconds_taken(lambda work=work: stop(work)) == pytest.approx(1.06)
            assert leases.held == 0, (outer, inner)


@pytest.mark.parametrize("stop", STOPS)
def test_asyncios_own_task_group_cleans_up_too(stop):
    leases = Leases()
    work = in_a_fan_out(in_asyncios_task_group(lambda: holding(leases)))
    assert (seconds_taken(lambda: stop(work)), leases.held) == (pytest.approx(1.02), 0)


@pytest.mark.parametrize("stop", STOPS)
def test_a_swallowed_cancellation_ends_after_one_grace_however_deep(stop):
    def then_hang(work):
        async def layer():
            try:
                await work()
            finally:
                with call_timeout(60, "cleanup"):
                    await fan_out(stubborn, [1], limit=1)

        return layer

    for outer in LAYERS:
        for inner in LAYERS:
            work = then_hang(outer(then_hang(inner(stubborn))))
            assert seconds_taken(lambda work=work: stop(work)) == pytest.approx(2.25), (
                outer,
                inner,
            )


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_what_starts_after_a_swallowed_cancellation_still_cleans_up(stop, layer):
    leases = Leases()

    async def like_a_pool():
        with suppress(asyncio.CancelledError):
            await anyio.sleep_forever()
        await holding(leases)

    work = layer(like_a_pool)
    assert seconds_taken(lambda: stop(lambda: holding(leases, work))) == pytest.approx(2.04)
    assert leases.held == 0


@pytest.mark.parametrize("seconds", [0, 0.25, 5])
def test_the_grace_can_be_set(seconds):
    async def main():
        with grace_of(seconds):
            await by_budget(in_a_fan_out(stubborn))

    assert seconds_taken(main) == pytest.approx(1 + seconds * 1.25)


@pytest.mark.parametrize("layer", [lambda work: work, in_a_fan_out, in_a_producer])
@pytest.mark.parametrize("stop", STOPS)
def test_a_shield_holds_and_all_who_waited_for_it_still_get_their_grace(stop, layer):
    leases, steps = Leases(), []

    async def shielded():
        with anyio.move_on_after(60, shield=True):
            await anyio.sleep(5)
            steps.append("shielded")
        await anyio.sleep(0.001)
        steps.append("past the next await")

    async def work():
        await holding(leases, layer(lambda: holding(leases, shielded)))

    assert seconds_taken(lambda: stop(work)) == pytest.approx(5.04)
    assert (set(steps), leases.held) == ({"shielded"}, 0)


def test_cleanup_around_a_long_write_still_runs():
    leases = Leases()

    async def work():
        await holding(leases, lambda: run_to_end(anyio.sleep, 5))

    assert (seconds_taken(lambda: by_sibling(work)), leases.held) == (pytest.approx(5.02), 0)


def test_nothing_spins_in_a_shield_or_in_the_grace():
    async def work():
        try:
            with anyio.move_on_after(9, shield=True):
                await anyio.sleep(5)
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(0.5)

    async def main():
        loop, turns = asyncio.get_running_loop(), []
        step = loop.trigger.step
        loop.trigger.step = lambda clock: (turns.append(clock()), step(clock))
        await by_budget(in_a_fan_out(work))
        return turns

    assert len(run_virtually(main, "asyncio")) < 60


def test_a_task_group_does_not_take_the_cancellation_for_its_own():
    async def with_a_group_of_its_own():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            await anyio.sleep_forever()

    async def work():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(with_a_group_of_its_own)
        pytest.fail("it went on as if its children had finished")

    for stop in STOPS:
        assert seconds_taken(lambda stop=stop: stop(work)) == 1


@pytest.mark.parametrize("stop", STOPS)
def test_a_librarys_own_cancelled_error_is_still_the_scopes(stop):
    async def like_grpc():
        with suppress(asyncio.CancelledError):
            await anyio.sleep_forever()
        raise asyncio.CancelledError

    assert seconds_taken(lambda: stop(like_grpc)) == 1


def test_an_outer_cancellation_is_not_lost_when_cleanup_raises_an_error_of_its_own():
    async def work():
        with suppress(ConnectionError), call_timeout(0.9, "call"):
            try:
                await anyio.sleep_forever()
            finally:
                await anyio.sleep(0.2)
                raise ConnectionError
        await anyio.sleep(0.5)

    assert seconds_taken(lambda: by_budget(work)) == pytest.approx(1.1)


def test_another_task_cannot_keep_a_grace_going():
    async def heartbeat():
        for _ in range(100):
            await anyio.sleep(0.3)
            with bounded_cleanup(1, "a beat"):
                await anyio.lowlevel.checkpoint()

    async def work():
        task = asyncio.create_task(heartbeat())  # noqa: TID251
        try:
            await stubborn()
        finally:
            task.cancel()

    assert seconds_taken(lambda: by_budget(work)) == pytest.approx(2.25)


def test_a_plain_anyio_scope_inside_keeps_anyios_rule():
    leases = Leases()

    async def work():
        with budget(9, "job"), anyio.move_on_after(1):
            await holding(leases)

    assert (seconds_taken(work), leases.held) == (1, 1)


def test_timeouts_work_in_cleanup_and_afterwards():
    async def work():
        try:
            await anyio.sleep_forever()
        finally:
            assert time_left() == pytest.approx(1, abs=1e-5)
            with pytest.raises(CallTimeout), call_timeout(0.1, "cleanup"):
                await anyio.sleep_forever()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.1):  # noqa: TID251
                    await anyio.sleep_forever()

    async def main():
        await by_budget(work)
        await by_budget(work)
        task = asyncio.current_task()
        assert (task.cancelling(), task.cancel.__self__) == (0, task)

    assert seconds_taken(main) == pytest.approx(2.4)


def test_no_write_item_or_retry_starts_in_the_grace_unless_it_is_shielded():
    started = []

    async def note(what):
        started.append(what)

    async def refused():
        started.append("attempt")
        raise ConnectionError

    async def produce(emit):
        try:
            await anyio.sleep_forever()
        finally:
            with pytest.raises(asyncio.CancelledError):
                await run_to_end(note, "write")
            with pytest.raises(asyncio.CancelledError):
                await emit("item")
            with pytest.raises(ConnectionError):
                await Retrier(3, lambda: None).run(refused)
            with bounded_cleanup(0.1, "a refund"):
                await run_to_end(note, "shielded write")
            with anyio.move_on_after(0.5, shield=True):
                await run_to_end(note, "behind a short shield")
            with pytest.raises(asyncio.CancelledError), call_timeout(0.5, "no shield"):
                await run_to_end(note, "write")

    async def main():
        async with open_stream(produce, buffer=1):
            await anyio.sleep(1)

    seconds_taken(main)
    assert started == ["attempt", "shielded write", "behind a short shield"]


@pytest.mark.parametrize("layer", LAYERS)
def test_unshielded_cleanup_survives_cancellation_at_every_step(layer):
    async def scenario(leases):
        async def work():
            await leases.acquire()
            try:
                await anyio.sleep(0.5)
            except asyncio.CancelledError:
                await leases.release()
                raise
            leases.held -= 1

        await layer(work)()

    sweep(scenario, "asyncio", expect=None)


def test_a_thread_that_is_left_behind_learns_of_it_while_its_caller_cleans_up():
    seen = []

    def in_steps():
        seen.append(time_left())
        with suppress(asyncio.CancelledError):
            while True:
                anyio.from_thread.check_cancelled()
                time.sleep(0.01)
        seen.append(time_left())

    async def produce(emit):
        try:
            with call_timeout(30, "call"):
                await anyio.to_thread.run_sync(in_steps, abandon_on_cancel=True)
        finally:
            await until(2)

    async def until(count):
        while len(seen) < count:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    async def main():
        with grace_of(20):
            async with open_stream(produce, buffer=1):
                await until(1)
        assert seen == [pytest.approx(30, abs=5), 0]

    anyio.run(main)


def test_an_event_loop_in_a_thread_has_no_part_in_its_callers_grace():
    began, cancelled, seen = threading.Event(), threading.Event(), []

    async def in_its_own_loop():
        with call_timeout(30, "call"):
            seen.append(await anyio.to_thread.run_sync(time_left))

    def work():
        began.set()
        cancelled.wait(10)
        anyio.run(in_its_own_loop)

    async def produce(emit):
        thread = asyncio.create_task(anyio.to_thread.run_sync(work))  # noqa: TID251
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()
            await thread

    async def main():
        with grace_of(20):
            async with open_stream(produce, buffer=1):
                await anyio.to_thread.run_sync(began.wait)

    anyio.run(main)
    assert seen == [pytest.approx(30, abs=5)]
