"""What the service opens once and shares: upstreams, pools and the like."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from .kit import (
    Runtime,
    Upstream,  # example
    provided,
)
from .settings import Settings


@dataclass(frozen=True)
class Resources:
    """Give each resource a field here, and open it in `open_resources`."""

    sources: dict[str, Upstream]  # example


async def open_resources(runtime: Runtime[Settings]) -> Resources:
    """Open things with `runtime.open_upstream`, `runtime.enter` and `runtime.start`.

    Pattern 4, graceful shutdown: after SIGTERM the requests in flight are drained first. Only then
    is all of this closed, in reverse order, so no request ever finds a resource gone.
    """
    # example: start
    # Pattern 1, a timeout on each call. It covers the whole attempt, so a source that drips its
    # reply a byte at a time is stopped too.
    timeout = runtime.settings.call_timeout
    sources = {
        name: await runtime.open_upstream(name, url, timeout=timeout)
        for name, url in runtime.settings.sources.items()
    }
    # example: end
    return Resources(
        sources=sources,  # example
    )


async def get_resources(connection: HTTPConnection) -> Resources:
    """A test can replace this through `app.dependency_overrides`."""
    return provided(connection, Resources)


ResourcesDep = Annotated[Resources, Depends(get_resources)]
