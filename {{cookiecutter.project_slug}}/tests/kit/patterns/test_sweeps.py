"""Every pattern, cancelled at every step; and broken code, to show that the sweep can fail."""

import asyncio

import anyio
import pytest
import trio
from fastapi import FastAPI

from my_service.kit.concurrency.cleanup import bounded_cleanup
from my_service.kit.concurrency.deadlines import BudgetExceeded, CallTimeout, budget, call_timeout
from my_service.kit.concurrency.drain import Drain
from my_service.kit.concurrency.fanout import fan_out, fan_out_settled
from my_service.kit.concurrency.streams import open_stream
from my_service.kit.concurrency.unwrap import unwrap_single
from my_service.kit.concurrency.workers import open_workers
from my_service.kit.web.lifetime import Rules, protect

from ..fixture.routes import get_sources, router
from ..support.sweep import sweep
from ..support.upstream import fake_upstream


async def use(leases, seconds=1):
    await leases.acquire()
    try:
        await anyio.sleep(abs(seconds))
        if seconds < 0:
            raise ValueError
        return seconds
    finally:
        with bounded_cleanup(1, "a lease"):
            await leases.release()


async def timeout_inside_budget(leases):
    with budget(5, "job"), call_timeout(1, "call"):
        await use(leases, 9)


async def budget_around_timeout(leases):
    with budget(1, "job"), call_timeout(5, "call"):
        await use(leases, 9)


async def unwrapped_group(leases):
    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(use, leases, -1)
            group.start_soon(use, leases, 9)


async def fanned_out(leases):
    return await fan_out(lambda n: use(leases, n), [2, 1, 3], limit=2)


async def failing_fan_out(leases):
    await fan_out(lambda n: use(leases, n), [9, -1, 3], limit=2)


async def settled(leases):
    return list(map(type, await fan_out_settled(lambda n: use(leases, n), [1, -1, 2], limit=2)))


async def streamed(leases, numbers=(1, 2, 3), stop_at=None):
    async def produce(emit):
        for number in numbers:
            await emit(await use(leases, number))

    seen = []
    async with open_stream(produce, buffer=1) as items:
        async for item in items:
            seen.append(item)
            if item == stop_at:
                break
            await anyio.sleep(5)
    return seen


async def worked(leases):
    async with open_workers(limit=2, drain_timeout=9) as jobs:
        for seconds in (1, 2, 1):
            jobs.submit(use, leases, seconds)
    return jobs.unfinished


async def admitted(leases):
    drain = leases.shared(lambda: Drain(1))
    with drain.admit():
        await use(leases)
    await drain.wait_idle()
    return drain.in_flight


async def whole_request(leases):
    def create():
        app, source = FastAPI(), fake_upstream(leases, lambda request: [b"[1", b"]"])
        sources = dict.fromkeys("abc", source)

        async def fake_sources():
            return sources

        app.dependency_overrides[get_sources] = fake_sources
        app.include_router(router)
        protect(app, Rules(drain=Drain(1)))
        return app

    body, over = bytearray(), anyio.Event()
    messages = [{"type": "http.disconnect"}, {"type": "http.request"}]

    async def receive():
        await (over.wait() if len(messages) == 1 else anyio.lowlevel.checkpoint())
        return messages.pop()

    async def send(message):
        await anyio.lowlevel.checkpoint()
        body.extend(message.get("body", b""))
        if message.get("more_body") is False:
            over.set()

    scope = {"type": "http", "method": "GET", "path": "/v1/search/stream", "headers": []}
    await leases.shared(create)(scope | {"query_string": b"q=x"}, receive, send)
    return body.count(b"event: result"), body.count(b"event: done")


@pytest.mark.parametrize(
    ("scenario", "expect"),
    [
        (use, 1),
        (timeout_inside_budget, CallTimeout),
        (budget_around_timeout, BudgetExceeded),
        (unwrapped_group, ValueError),
        (fanned_out, [2, 1, 3]),
        (failing_fan_out, ValueError),
        (settled, [int, ValueError, int]),
        (streamed, [1, 2, 3]),
        (lambda leases: streamed(leases, stop_at=1), [1]),
        (lambda leases: streamed(leases, (1, -1)), ValueError),
        (worked, 0),
        (admitted, 0),
        (whole_request, (3, 1)),
    ],
)
def test_a_pattern_survives_cancellation_at_every_step(backend, scenario, expect):
    sweep(scenario, backend, expect=expect)


async def unshielded_cleanup(leases):
    await leases.acquire()
    try:
        await anyio.sleep(1)
    finally:
        await leases.release()


async def unbounded_shield(leases):
    try:
        await anyio.sleep(1)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(600)


async def await_before_try(leases):
    await leases.acquire()
    await anyio.sleep(1)
    try:
        await anyio.sleep(1)
    finally:
        with bounded_cleanup(1, "a lease"):
            await leases.release()


async def orphan_task(leases):
    if anyio.get_cancelled_exc_class() is trio.Cancelled:
        trio.lowlevel.spawn_system_task(anyio.sleep, 1)
    else:
        leases.task = asyncio.create_task(anyio.sleep(1))  # noqa: TID251
    await anyio.sleep(2)


@pytest.mark.parametrize(
    ("scenario", "finding"),
    [
        (unshielded_cleanup, "a lease was left"),
        (unbounded_shield, "cleanup overran"),
        (await_before_try, "a lease was left"),
        (orphan_task, "a task was left"),
    ],
)
def test_the_sweep_finds_broken_code(backend, scenario, finding):
    with pytest.raises(AssertionError, match=finding):
        sweep(scenario, backend, expect=None)
