"""Keep each MCP connection in a task of its own.

The SDK's client holds a task group, which cancels whichever task opened it when the connection
fails. Opened in a request or in the main task, one bad server would take that down with it.
"""

import logging
import re
import sys
import zlib
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic_core import from_json

from ...concurrency.deadlines import call_timeout
from ...concurrency.fanout import fan_out
from ...concurrency.unwrap import leaves
from ...runtime.lifespan import Runtime
from ...runtime.settings import KitSettings
from ..registry import Context, OutcomeUnknown, Tool, ToolError
from .config import ServerConfig, read_config
from .results import describe_error, describe_result
from .stderr import open_stderr

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 60  # The first run of `npx` or `uvx` downloads the server.
_START_WAIT = 5
_CHECK_EVERY = 5
_LONGEST_BACKOFF = 5
_REFUSED_CHECKS = 2
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class Connection:
    def __init__(
        self, name: str, config: ServerConfig, timeout: float, tools: dict[str, Tool]
    ) -> None:
        self.tried = anyio.Event()
        self._name, self._config, self._tools = name, config, tools
        self._timeout = config.call_timeout or timeout
        self._client: Client | None = None
        self._offered: dict[str, Tool] = {}
        self._doubt = anyio.Event()
        self._calls = 0

    async def keep_open(self) -> None:
        backoff = 0.1
        while True:
            began = anyio.current_time()
            try:
                await self._connect_and_watch()
            except Exception as error:
                # Types only: the messages can hold the server's URL, credentials included.
                causes = ", ".join(type(leaf).__name__ for leaf in leaves(error))
                log.warning("MCP server %s is unavailable (%s)", self._name, causes)
            self.tried.set()
            was_healthy = anyio.current_time() - began > _LONGEST_BACKOFF
            backoff = 0.1 if was_healthy else min(backoff * 2, _LONGEST_BACKOFF)
            await anyio.sleep(backoff)

    async def _connect_and_watch(self) -> None:
        # The timeout is only for connecting. But the client opens a task group inside it, and
        # scopes must close in order, so it stays open and its deadline is removed.
        with anyio.fail_after(_CONNECT_TIMEOUT) as connecting:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(await self._create_client(stack))
                connecting.deadline = float("inf")
                try:
                    await self._watch(client)
                except Exception:
                    # The server may still be answering them, and each has its own timeout.
                    self._client = None
                    while self._calls:  # noqa: ASYNC110 (only after a failed check)
                        await anyio.sleep(0.05)
                    raise
                finally:
                    self._client = None

    async def _watch(self, client: Client) -> None:
        """Listing the tools is also the health check."""
        refusals = 0
        while True:
            self._doubt = anyio.Event()
            try:
                with call_timeout(self._timeout, self._name):
                    await self._refresh(client)
                self._client, refusals = client, 0
            except MCPError as error:  # A 429 or a 503 says that it is busy, not that it has gone.
                refusals += 1
                is_lost = error.code in (types.CONNECTION_CLOSED, types.INVALID_REQUEST)
                if is_lost or refusals > _REFUSED_CHECKS or self._client is None:
                    raise
            self.tried.set()
            with anyio.move_on_after(_CHECK_EVERY):
                await self._doubt.wait()

    async def _create_client(self, stack: AsyncExitStack) -> Client:
        config = self._config
        if config.url is not None:
            # No timeout of its own: each call has a total one.
            create = partial(httpx2.AsyncClient, headers=config.headers, timeout=None)
            http = await stack.enter_async_context(await anyio.to_thread.run_sync(create))
            return Client(streamable_http_client(config.url, http_client=http), cache=None)
        command = [config.command or "", *config.args]
        # tether.py makes the server end with the service. On Windows the SDK does that itself.
        if sys.platform != "win32":
            command = [
                sys.executable,
                "-I",
                "-S",
                str(Path(__file__).with_name("tether.py")),
                *command,
            ]
        env = config.environment()
        server = StdioServerParameters(
            command=command[0], args=command[1:], env=env, cwd=config.cwd
        )
        stderr = stack.enter_context(
            await anyio.to_thread.run_sync(open_stderr, self._name, config)
        )
        return Client(stdio_client(server, errlog=stderr), cache=None)

    async def _refresh(self, client: Client) -> None:
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        names = {each.name: [each.name, f"{self._name}__{each.name}"] for each in listed}
        every_name = [*chain(*names.values())]
        if not self.tried.is_set():
            for pattern in self._config.unused_patterns(every_name):
                log.warning("MCP server %s has no tool that matches %s", self._name, pattern)
        listed = [each for each in listed if self._config.allows(names[each.name])]
        for name in self._offered:
            del self._tools[name]
        marks = [self._config.must_ask(names[each.name], every_name) for each in listed]
        self._offered = {tool.name: tool for tool in map(self._adapt, listed, marks)}
        self._tools.update(self._offered)

    def _adapt(self, remote: types.Tool, needs_approval: bool) -> Tool:
        wanted = f"{self._name}__{remote.name}"
        name = re.sub(r"[^A-Za-z0-9_-]", "_", wanted)  # What OpenAI allows, 64 at most.
        if name != wanted or len(name) > 64 or name in self._tools:
            name = f"{name[:55]}_{zlib.crc32(repr((self._name, remote.name)).encode()):08x}"
        return Tool(
            name=name,
            description=remote.description or "",
            parameters=with_properties(remote.input_schema),
            run=partial(self._call, remote.name),
            check=self._prepare,
            timeout=self._timeout,
            needs_approval=needs_approval,
            cancel_on_disconnect=True,  # Through the protocol, so the server decides what stops.
        )

    def _prepare(self, arguments: str) -> tuple[Client, dict[str, Any]]:
        try:
            values = from_json(arguments)
        except ValueError:
            values = None
        if not isinstance(values, dict):
            raise ToolError("invalid arguments: expected a JSON object")
        if self._client is None:
            raise ToolError(f"the MCP server {self._name} is unavailable")
        return self._client, values

    async def _call(self, name: str, arguments: str, context: Context[Any]) -> str:
        client, values = self._prepare(arguments)
        self._calls += 1
        try:
            result = await client.call_tool(name, values)
        except MCPError as error:
            self._doubt.set()  # Check on the server now: it may have died.
            kind = ToolError if error.code in _REFUSALS else OutcomeUnknown
            words = describe_error(error, self._config)
            raise kind(f"the MCP server {self._name} failed: {words}") from None
        except Exception as error:
            # Only the type: the SDK's text quotes a result that is malformed or breaks its schema.
            what = f"the MCP server {self._name} sent no usable result ({type(error).__name__})"
            log.warning("%s", what)
            raise OutcomeUnknown(what) from None
        except anyio.get_cancelled_exc_class():
            # The call timed out or its client left. Check now whether the server has hung.
            self._doubt.set()
            raise
        finally:
            self._calls -= 1
        text = describe_result(result)
        if result.is_error:
            raise ToolError(text)
        return text


def with_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """OpenAI refuses a whole request over one tool whose schema lacks these, or is a choice.

    The server still checks each call against its own schema.
    """
    rest, properties = dict(schema), dict[str, Any]()
    for choice in ("anyOf", "oneOf", "allOf"):
        for branch in rest.pop(choice, None) or ():
            properties |= (isinstance(branch, dict) and branch.get("properties")) or {}
    properties |= schema.get("properties") or {}
    return {**rest, "type": "object", "properties": _with_items(properties)}


def _with_items(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return [*map(_with_items, schema)] if isinstance(schema, list) else schema
    needed: dict[str, Any] = {"items": {}} if schema.get("type") == "array" else {}
    return needed | {name: _with_items(each) for name, each in schema.items()}


async def open_servers(runtime: Runtime[KitSettings], path: Path) -> dict[str, Tool]:
    """Return the servers' tools. The dict stays up to date as servers come, go and change."""
    # The SDK's own log lines quote what servers send. Ours say which server failed, and how.
    for logger in ("mcp", "client"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    configs, timeout = await anyio.to_thread.run_sync(read_config, path), runtime.policy.timeout
    tools: dict[str, Tool] = {}
    connections = [Connection(name, each, timeout, tools) for name, each in configs.items()]

    async def keep_all_open() -> None:  # In one task group, so that they also close side by side.
        await fan_out(Connection.keep_open, connections, limit=len(connections))

    if connections:
        await runtime.start("MCP servers", keep_all_open)
    # Wait, so that the first request has its tools. A server that is slower joins in later.
    with anyio.move_on_after(_START_WAIT):
        for connection in connections:
            await connection.tried.wait()
    return tools
