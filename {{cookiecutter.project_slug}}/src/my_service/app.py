"""The FastAPI app: its lifespan, its routers, and who may call. Importing it opens nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.requests import HTTPConnection

from . import NAME, __version__, kit
from .agent.wiring import open_agent  # [agent]
from .kit.agent import openai_api, page  # [agent]
from .kit.agent import routes as chat  # [agent]
from .kit.storage import conversation_routes, open_storage, run_routes  # [storage]
from .kit.telemetry import routes as operations
from .search import routes as search  # example
from .service import open_resources
from .settings import Settings
from .storage.migrations import VERSIONS  # [storage]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with kit.open_runtime(app, Settings) as runtime:
        resources = await open_resources(runtime)
        runtime.provide(resources)
        # [agent only] runtime.provide(chat.Chats(await open_agent(runtime, resources)))
        await open_storage(runtime, await open_agent(runtime, resources), VERSIONS)  # [storage]
        yield runtime.state


app = FastAPI(
    title=NAME,
    version=__version__,
    lifespan=lifespan,
    responses=kit.OPENAPI_RESPONSES,
    redoc_url=None,
    telemetry={"metrics": False, "logs": False},  # The kit has its own. Traces stay on.
)

app.include_router(search.router)  # example
app.include_router(chat.router)  # [agent]
app.include_router(openai_api.router)  # [agent]
app.include_router(page.router)  # [agent]
app.include_router(conversation_routes.router)  # [storage]
app.include_router(run_routes.router)  # [storage]
app.include_router(operations.router)


async def identify(connection: HTTPConnection) -> str:
    """Who may call. Return the caller, which routes get as `kit.Caller`, or raise a 401.

    If you replace the keys with a check of your own, set APP_AUTH=custom.
    """
    return await kit.caller_by_key(connection)


# Every other route goes through `identify`, except the probes and `route_rules(public=True)`.
PUBLIC = {"GET /docs", "GET /docs/oauth2-redirect", "GET /openapi.json"}
PUBLIC |= page.PATHS  # [agent]

# Every route gets a budget, stops or finishes when its client leaves, and is drained at shutdown.
# Add middleware and mounts as in any FastAPI app, before or after this.
rules = kit.rules_from_settings(
    identify,
    public=PUBLIC,
    problem_formats=openai_api.PROBLEM_FORMATS,  # [agent]
)
kit.protect(app, rules, problems=True)
kit.document_keys(app)
