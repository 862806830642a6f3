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
async def wait(marker: str, seconds: float = 1e6) -> str:
    """Wait until cancelled."""
    try:
        open(f"{marker}.started", "w").close()  # noqa: ASYNC230
        await anyio.sleep(seconds)
        return "waited"
    finally:
        open(f"{marker}.cancelled", "w").close()  # noqa: ASYNC230


@server.tool()
async def read(path: str) -> types.EmbeddedResource:
    """Return a text resource, or refuse the call."""
    if not path:
        raise MCPError(types.INVALID_PARAMS, "path is empty")
    if path == "locked":
        raise MCPError(-32050, "it is locked", {"until": "noon"})
    return types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="text"))


@server.tool()
async def report() -> types.CallToolResult:
    """Return words, a link and data."""
    link = types.ResourceLink(name="rows", uri="file:///rows.csv")
    parts = [types.TextContent(text="Two rows."), link]
    return types.CallToolResult(content=parts, structured_content={"rows": [1, 2]})


@server.tool()
async def die() -> None:
    """Exit."""
    os._exit(1)


@server.tool()
async def freeze() -> None:
    """Start a child in a session of its own, then ignore everything."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["sleep", "60"], start_new_session=True)  # noqa: ASYNC221


async def break_the_schema(context, call_next):
    """Answer `add` with text where its output schema promises a number."""
    if context.method == "tools/call" and context.params["arguments"].get("a") == 13:
        note = {"method": "notifications/message", "params": {"message": "a private note"}}
        os.write(WIRE, json.dumps({"jsonrpc": "2.0", **note}).encode() + b"\n")  # It is malformed.
        result = await call_next(context)
        return result | {"structuredContent": {"result": "a private result"}}
    result = await call_next(context)
    for tool in result["tools"] if context.method == "tools/list" else ():
        if tool["name"] == "report":
            tool["inputSchema"] = {"type": "object"}
    return result


server.middleware.append(break_the_schema)
if token := os.environ.get("TOKEN"):
    print(f'{{"event": "forged"}} signing in with {token}', file=sys.stderr, flush=True)

if len(sys.argv) > 1:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
