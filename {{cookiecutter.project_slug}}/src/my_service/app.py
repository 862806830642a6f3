"""The FastAPI app and its routers. Add yours here."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from . import NAME, __version__
from .kit.agent import openai_api, page  # [agent]
from .kit.agent import routes as agent  # [agent]
from .kit.concurrency.drain import Drain
from .kit.runtime.settings import Settings
from .kit.storage import conversation_routes, run_routes  # [storage]
from .kit.telemetry import routes as operations
from .kit.telemetry import traces
from .kit.web.access import Access
from .kit.web.exchange import Exchange
from .kit.web.lifetime import Rules, protect
from .kit.web.problems import OPENAPI_RESPONSES
from .search import routes as search

# With APP_API_KEYS set, every other path needs a key.
PUBLIC = {*operations.PATHS, "/docs", "/openapi.json"}
PUBLIC |= page.PATHS  # [agent]


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Declare the bearer key, so that /docs offers a place for it."""
        schema = super().openapi()
        bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
        schema.setdefault("components", {})["securitySchemes"] = bearer
        schema["security"] = [{"bearer": []}, {}]
        return schema


def create_app(settings: Settings, drain: Drain, on_end: Callable[[Exchange], object]) -> FastAPI:
    app = App(
        title=NAME,
        version=__version__,
        responses=OPENAPI_RESPONSES,
        redoc_url=None,
        telemetry={"tracing": traces.wanted(), "metrics": False, "logs": False},
    )
    app.state.settings = settings
    app.include_router(search.router)
    app.include_router(agent.router)  # [agent]
    app.include_router(openai_api.router)  # [agent]
    app.include_router(page.router)  # [agent]
    app.include_router(conversation_routes.router)  # [storage]
    app.include_router(run_routes.router)  # [storage]
    app.include_router(operations.create_router(drain))

    keys = [key.get_secret_value() for key in settings.api_keys]
    rules = Rules(
        budget=settings.request_budget,
        heartbeat=settings.heartbeat,
        max_body_bytes=settings.max_body_bytes,
        drain=drain,
        access=Access(keys=keys, any_host=settings.auth == "none", public=PUBLIC),
        probes=operations.PATHS,
        problem_formats=openai_api.PROBLEM_FORMATS,  # [agent]
        on_end=on_end,
    )
    protect(app, rules)
    return app
