"""Pass the turn's deadline into the tasks of an agent whose loop comes from another library."""

from ..concurrency.native import run_native
from .contract import Agent
from .loop import Loop


def with_the_deadline(agent: Agent) -> Agent:
    """Our own loop's tasks are inside the cancel scopes, and see the deadline without help."""
    if isinstance(agent, Loop):
        return agent
    return lambda turn, emit: run_native(agent, turn, emit)
