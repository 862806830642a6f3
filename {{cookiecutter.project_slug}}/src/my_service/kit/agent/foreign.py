"""Make any agent stop when it is cancelled, whichever library its loop comes from."""

from ..concurrency.native import run_native
from .contract import Agent
from .loop import Loop


def stoppable(agent: Agent) -> Agent:
    """Our own loop is written for anyio's cancellation. Any other is given asyncio's."""
    if isinstance(agent, Loop):
        return agent
    return lambda turn, emit: run_native(agent, turn, emit)
