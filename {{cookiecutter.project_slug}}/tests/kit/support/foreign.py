import asyncio


async def asyncio_library(fn):
    """Runs `fn` as LangGraph runs a tool: in a task that it stops only after some other awaits."""
    task = asyncio.create_task(fn())  # noqa: TID251
    try:
        await asyncio.wait([task])
        return task.result()
    finally:
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
