"""Open the model and the tools that the settings name."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

from ..runtime.environment import require_extra
from ..runtime.lifespan import Runtime
from ..runtime.settings import KitSettings
from .model import Model
from .registry import Context, Tool
from .toolbox import Toolbox


async def open_toolbox(
    runtime: Runtime[KitSettings], tools: dict[str, Tool], context: Context[Any]
) -> Toolbox:
    """These tools, and those of the servers in APP_MCP_CONFIG, until shutdown."""
    settings = runtime.settings
    mcp_tools: dict[str, Tool] = {}
    if settings.mcp_config is not None:
        require_extra("mcp", "APP_MCP_CONFIG")
        from .mcp.servers import open_servers  # Importing the SDK takes most of a second.

        mcp_tools = await open_servers(runtime, settings.mcp_config)
    every_tool = ChainMap(mcp_tools, tools)
    return Toolbox(every_tool, context, runtime.policy, settings.max_tool_result_chars)


async def open_model(runtime: Runtime[KitSettings], toolbox: Toolbox) -> Model:
    """The model at APP_MODEL_URL, which is offered the toolbox's tools, until shutdown."""
    settings = runtime.settings
    policy = replace(
        runtime.policy, timeout=settings.model_timeout, idle_timeout=settings.model_idle_timeout
    )
    url, key = settings.model_url, settings.model_api_key
    upstream = await runtime.open_upstream("model", url, key=key, policy=policy)
    return Model(upstream, settings.model_name, toolbox.schemas)
