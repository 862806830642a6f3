"""Open the model and the tools that the settings name."""

from collections import ChainMap
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from ..runtime.environment import require_extra
from ..runtime.lifespan import Runtime
from ..runtime.settings import KitSettings, ModelChoice
from ..web.state import STATE_KEY
from .model import Model
from .models.api import Api, with_options
from .models.chat_api import ChatApi
from .registry import Context, Tool
from .toolbox import Toolbox


@dataclass(frozen=True)
class _McpTools:
    """Provided by the main toolbox, so that no other starts the servers again."""

    tools: dict[str, Tool]


async def open_toolbox(
    runtime: Runtime[KitSettings],
    tools: dict[str, Tool],
    context: Context[Any],
    *,
    main: bool | None = None,
) -> Toolbox:
    """A toolbox of these tools, until shutdown.

    The main toolbox also has those of the servers in APP_MCP_CONFIG. It is the first that is
    opened. To open another before it, pass `main=False`.
    """
    settings, provided = runtime.settings, runtime.state[STATE_KEY]
    limits = runtime.policy, settings.max_tool_result_chars
    is_main = _McpTools not in provided if main is None else main
    if not is_main:
        return Toolbox(tools, context, *limits, name="another")
    if _McpTools not in provided:
        runtime.provide(_McpTools(await _open_mcp_servers(runtime)))
    return Toolbox(ChainMap(provided[_McpTools].tools, tools), context, *limits)


async def _open_mcp_servers(runtime: Runtime[KitSettings]) -> dict[str, Tool]:
    if runtime.settings.mcp_config is None:
        return {}
    require_extra("mcp", "APP_MCP_CONFIG")
    from .mcp.servers import open_servers  # Importing the SDK takes most of a second.

    return await open_servers(runtime, runtime.settings.mcp_config)


async def open_model(runtime: Runtime[KitSettings], toolbox: Toolbox) -> Model:
    """The model at APP_MODEL_URL and any fallback, offered the toolbox's tools, until shutdown."""
    settings = runtime.settings
    api = await _open_api(runtime, "model", settings.first_model())
    second = settings.second_model()
    fallback = second and await _open_api(runtime, "fallback model", second)
    return Model(api, toolbox.schemas, fallback, settings.fallback_after)


async def _open_api(runtime: Runtime[KitSettings], label: str, chosen: ModelChoice) -> Api:
    settings = runtime.settings
    policy = replace(
        runtime.policy, timeout=settings.model_timeout, idle_timeout=settings.model_idle_timeout
    )
    headers = {name: value.get_secret_value() for name, value in chosen.headers.items()}
    open_upstream = partial(
        runtime.open_upstream, label, chosen.url, policy=policy, headers=headers
    )
    if chosen.api == "chat":
        return ChatApi(await open_upstream(key=chosen.key), chosen.name, chosen.options)
    sdk = {"anthropic": "anthropic", "google": "google.genai", "responses": "openai"}[chosen.api]
    for module in ("pydantic_ai", sdk):
        require_extra("providers", f"APP_MODEL_API={chosen.api}", module)
    from .models.bridge import Bridge
    from .models.providers import ProviderApi, create_model

    upstream, key = await open_upstream(), chosen.key.get_secret_value() if chosen.key else "none"
    bridge = Bridge(upstream, partial(with_options, options=chosen.options))
    model = await anyio.to_thread.run_sync(
        create_model, chosen.api, chosen.name, chosen.url, key, bridge
    )
    return ProviderApi(model, upstream, policy, chosen.options, key)
