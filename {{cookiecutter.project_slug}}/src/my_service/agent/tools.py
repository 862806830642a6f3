"""The agent's tools. To add one, write a typed async function with a docstring, under `@tool()`.

The model reads the name, the docstring and the types. A tool runs at most once for each call, and
to its end, unless you mark it `repeatable`. Its timeout is APP_CALL_TIMEOUT unless it sets its own.
"""

from typing import Any  # example

from ..kit import (
    Upstream,  # example
    agent,
)
from ..kit.agent import ToolError  # example
from ..service import Resources

tool = agent.Registry()


class Context(agent.Context[Resources]):
    """A tool with a parameter of this type gets `resources`, `caller`, `progress` and more."""

    # example: start
    @property
    def sources(self) -> dict[str, Upstream]:
        return self.resources.sources


@tool(repeatable=True)
async def search(context: Context, source: str, query: str) -> Any:
    """Search one source."""
    if source not in context.sources:
        raise ToolError(f"no such source; there are: {', '.join(context.sources) or 'none'}")
    return await context.sources[source].get_json(params={"q": query})
    # example: end
