"""A real MCP server for the tests. With a port it speaks streamable HTTP, and otherwise stdio."""

import json
import os
import signal
import subprocess
import sys

import anyio
from mcp import MCPError, types
from mcp.server import MCPServer

WIRE = os.dup(1)
server = MCPServer("practice", log_level="CRITICAL")


@server.tool()
async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@server.tool()
async def wait(marker: str) -> None:
    """Wait until cancelled."""
    try:
        open(f"{marker}.started", "w").close()  # noqa: ASYNC230
        await anyio.sleep_forever()
    finally:
        open(f"{marker}.cancelled", "w").close()  # noqa: ASYNC230


@server.tool()
async def read(path: str) -> types.EmbeddedResource:
    """Return a text resource, or refuse the call."""
    if not path:
        raise MCPError(types.INVALID_PARAMS, "path is empty")
    return types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="text"))


@server.tool()
async def die() -> None:
    """Exit."""
    os._exit(1)


@server.tool()
async def freeze() -> None:
    """Start a child, then ignore everything."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["sleep", "60"])  # noqa: ASYNC221


async def break_the_schema(context, call_next):
    """Answer `add` with text where its output schema promises a number."""
    if context.method == "tools/call" and context.params["arguments"].get("a") == 13:
        note = {"method": "notifications/message", "params": {"message": "a private note"}}
        os.write(WIRE, json.dumps({"jsonrpc": "2.0", **note}).encode() + b"\n")  # It is malformed.
        result = await call_next(context)
        return result | {"structuredContent": {"result": "a private result"}}
    return await call_next(context)


server.middleware.append(break_the_schema)
if token := os.environ.get("TOKEN"):
    print(f'{{"event": "forged"}} signing in with {token}', file=sys.stderr, flush=True)

if len(sys.argv) > 1:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
