"""What `demo` and your tests run against. Give each upstream that you add a script and a URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI

from ..agent.tools import tool  # [storage]
from ..kit import KitSettings
from ..kit.runtime.launch import Demo
from . import (
    locks,
    model,  # [agent]
    refunds,  # [storage]
    shop,
    sources,  # example
)
from .server import PracticeUpstream, Script


def scripts() -> dict[str, Script]:
    """Each path of the practice upstream, and how it answers."""
    paths: dict[str, Script] = {shop.PATH: shop.payments, **locks.scripts()}
    paths |= {f"/{name}": sources.source for name in sources.NAMES}  # example
    # [agent:start]
    paths[model.PATH] = model.scripted(
        sources.NAMES,  # example
    )
    # [agent:end]
    return paths


def settings_for(upstream: PracticeUpstream) -> dict[str, object]:
    """These win over the environment, so that scripted data never reaches anything real."""
    return {
        "sources": {name: f"{upstream.url}/{name}" for name in sources.NAMES},  # example
        "model_url": f"{upstream.url}/v1",  # [agent]
        "model_name": "scripted",  # [agent]
        # [agent:start]
        **dict.fromkeys(["model_api_key", "model_api", "model_options", "model_headers"]),
        **{name: None for name in KitSettings.model_fields if name.startswith("fallback_")},
        # [agent:end]
        "database_url": "sqlite:///demo.db",  # [storage]
    }


@contextmanager
def open_demo(app: FastAPI) -> Iterator[Demo]:
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = bypass if bypass == "*" else f"127.0.0.1,{bypass}"
    upstream = PracticeUpstream(scripts())
    app.include_router(shop.create_router(upstream.url))
    app.include_router(locks.create_router(upstream.url))
    tool(needs_approval=True)(refunds.demo_refund)  # [storage]
    short_enough_to_watch = {
        "call_timeout": 2,
        "request_budget": 8,
        "model_idle_timeout": 3,  # [agent]
        "run_budget": 8,  # [storage]
    }
    with upstream.running():
        yield Demo(
            defaults=short_enough_to_watch, overrides=settings_for(upstream), welcome=welcome
        )


def welcome(url: str, settings: KitSettings) -> str:
    chat = '{"messages": [{"role": "user", "content": "Hi"}], "stream": true}'  # [agent]
    lines = [
        f"Demo on {url}. Its upstreams are scripted. Try:",
        # [agent:start]
        f"  {url}/  (the chat page)",
        f"  curl -N {url}/v1/chat -H 'content-type: application/json' -d '{chat}'",
        # [agent:end]
        f"  curl {url}/v1/runs -H 'content-type: application/json' -d '{chat}'",  # [storage]
        # example: start
        f"  curl -N '{url}/v1/search/stream?q=anyio'     # results as they land",
        f"  curl '{url}/v1/search?q=slow'                # a timeout",
        f"  curl '{url}/v1/search?q=fail'                # one failure cancels the rest",
        f"  curl '{url}/v1/search?q=drip&partial=true'   # keep what worked",
        # example: end
        f"  curl -m 0.3 -X POST {url}/demo/orders        # leave in the middle of a write...",
        f"  curl {url}/demo/orders                       # ...which still completes",
        f"  curl -m 0.3 {url}/demo/report                # leave while a lock is held...",
        f"  curl {url}/demo/locks                        # ...which is still released",
        "Ctrl-C drains. A second Ctrl-C skips the wait.",
    ]
    if settings.has_keys:
        lines.append("Keys are set, so add -H 'authorization: Bearer KEY'.")
    return "\n".join(lines)
