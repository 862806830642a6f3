"""The sources, behind an MCP server that speaks streamable HTTP."""

import asyncio
import json
import sys

from mcp.server import MCPServer

from .upstream import RESULT, SOURCE_DELAY

server = MCPServer("sources", log_level="CRITICAL")


@server.tool()
async def search(source: str, query: str) -> str:
    """Search one source."""
    await asyncio.sleep(SOURCE_DELAY)
    return json.dumps(RESULT)


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1]))
