"""Build the agent from the settings. To use another loop, yield that from `open_agent`."""

from collections import ChainMap
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from ..kit.agent.contract import Agent
from ..kit.agent.loop import Loop
from ..kit.agent.model import Model
from ..kit.agent.registry import Context, Tool
from ..kit.agent.toolbox import Toolbox
from ..kit.concurrency.signals import Stop
from ..kit.runtime.environment import require_extra
from ..kit.runtime.settings import Settings
from ..kit.upstream.client import Policy, Upstream, open_upstream
from .prompt import system_prompt
from .tools import tool as own_tools


@asynccontextmanager
async def open_agent(
    settings: Settings, policy: Policy, sources: Mapping[str, Upstream], stop: Stop
) -> AsyncIterator[Agent]:
    key = settings.model_api_key
    headers = {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}
    slower = replace(
        policy, timeout=settings.model_timeout, idle_timeout=settings.model_idle_timeout
    )
    async with AsyncExitStack() as resources:
        enter = resources.enter_async_context
        model = await enter(
            open_upstream("model", settings.model_url or "", slower, headers=headers)
        )
        mcp_tools: dict[str, Tool] = {}
        if settings.mcp_config is not None:
            require_extra("mcp", "APP_MCP_CONFIG")
            from ..kit.agent.mcp.servers import (
                open_servers,  # Importing the SDK takes most of a second.
            )

            mcp_tools = await enter(open_servers(settings.mcp_config, policy.timeout, stop))
        tools = ChainMap(mcp_tools, own_tools)
        toolbox = Toolbox(tools, Context(sources), policy, settings.max_tool_result_chars)
        yield Loop(
            ask_model=Model(model, settings.model_name or "", toolbox.schemas),
            run_tool=toolbox.run,
            system_prompt=system_prompt(sources),
            max_steps=settings.max_steps,
            max_tool_calls=settings.max_tool_calls,
        )
