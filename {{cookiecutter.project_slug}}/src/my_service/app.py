"""The FastAPI app: its lifespan, its routers, and who may call. Importing it opens nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from . import NAME, __version__
from .agent.wiring import open_agent  # [agent]
from .kit import OPENAPI_RESPONSES, document_keys, open_runtime, protect, rules_from_settings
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
    async with open_runtime(app, Settings) as runtime:
        resources = await open_resources(runtime)
        runtime.provide(resources)
        # [agent only] runtime.provide(chat.Chats(await open_agent(runtime, resources)))
        await open_storage(runtime, await open_agent(runtime, resources), VERSIONS)  # [storage]
        yield runtime.state


app = FastAPI(
    title=NAME,
    version=__version__,
    lifespan=lifespan,
    responses=OPENAPI_RESPONSES,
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

# With APP_API_KEYS set, every other path but the probes needs a key.
PUBLIC = {"/docs", "/openapi.json"}
PUBLIC |= page.PATHS  # [agent]

# Add middleware above `protect`, so that the key check and the limits come before it. Add
# CORSMiddleware below it, so that a preflight needs no key and errors get its headers too.
#
# Every route gets a budget, stops or finishes when its client leaves, and is drained at shutdown.
# [web only] protect(app, rules_from_settings(public=PUBLIC))
# [agent:start]
protect(app, rules_from_settings(public=PUBLIC, problem_formats=openai_api.PROBLEM_FORMATS))
# [agent:end]
document_keys(app)
