from contextlib import asynccontextmanager

import anyio

from ..fixture import app


def opening_too(open_more):
    """The fixture app's `open_resources`, followed by `await open_more(runtime)`."""
    open_resources = app.open_resources

    async def open_both(runtime):
        resources = await open_resources(runtime)
        await open_more(runtime)
        return resources

    return open_both


@asynccontextmanager
async def crashing_resource(when):
    """It has a task of its own, as a queue's consumer would, which fails once `when()` is true."""

    async def consume():
        while not await anyio.to_thread.run_sync(when):  # noqa: ASYNC110
            await anyio.sleep(0.02)
        raise RuntimeError("boom")

    async with anyio.create_task_group() as group:
        group.start_soon(consume)
        yield
        group.cancel_scope.cancel()
