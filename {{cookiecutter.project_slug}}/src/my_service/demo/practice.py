"""What `demo` runs against, and what it tells people to try."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from . import shop, sources
from .model import PATH, model  # [agent]
from .server import PracticeUpstream, Script

# Short enough to watch. A value that is given still wins.
_IMPATIENT = {
    "call_timeout": 2,
    "request_budget": 8,
    "model_idle_timeout": 3,  # [agent]
}
# Scripted data must not reach these, whatever is given.
_ISOLATED = {
    "audit_url": None,
    "model_api_key": None,  # [agent]
    "database_url": "sqlite:///demo.db",  # [storage]
}


def scripts() -> dict[str, Script]:
    paths: dict[str, Script] = {f"/{name}": sources.source for name in sources.NAMES}
    paths[shop.PATH] = shop.payments
    paths[PATH] = model  # [agent]
    return paths


def settings_for(upstream: PracticeUpstream) -> dict[str, object]:
    return {
        "sources": {name: f"{upstream.url}/{name}" for name in sources.NAMES},
        "model_url": f"{upstream.url}/v1",  # [agent]
        "model_name": "scripted",  # [agent]
    }


@contextmanager
def open_practice(given: Mapping[str, object]) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the practice upstream's URL, and the settings that point the service at it."""
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = bypass if bypass == "*" else f"127.0.0.1,{bypass}"
    upstream = PracticeUpstream(scripts())
    with upstream.running():
        yield upstream.url, {**_IMPATIENT, **given, **_ISOLATED, **settings_for(upstream)}


def welcome(url: str, *, needs_key: bool) -> str:
    chat = '{"messages": [{"role": "user", "content": "Hi"}], "stream": true}'  # [agent]
    lines = [
        f"Demo on {url}. The sources are scripted. Try:",
        # [agent:start]
        f"  {url}/  (the chat page; the model is scripted too)",
        f"  curl -N {url}/v1/chat -H 'content-type: application/json' -d '{chat}'",
        # [agent:end]
        f"  curl {url}/v1/runs -H 'content-type: application/json' -d '{chat}'",  # [storage]
        f"  curl -N '{url}/v1/search/stream?q=anyio'     # results as they land",
        f"  curl '{url}/v1/search?q=slow'                # a timeout",
        f"  curl '{url}/v1/search?q=fail'                # one failure cancels the rest",
        f"  curl '{url}/v1/search?q=drip&partial=true'   # keep what worked",
        f"  curl -m 0.3 -X POST {url}/demo/orders        # leave in the middle of a write...",
        f"  curl {url}/demo/orders                       # ...which still completes",
        "Ctrl-C drains. A second Ctrl-C skips the wait.",
    ]
    if needs_key:
        lines.append("APP_API_KEYS is set, so add -H 'authorization: Bearer KEY'.")
    return "\n".join(lines)
