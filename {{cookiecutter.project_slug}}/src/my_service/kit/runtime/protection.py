"""The rules for every request, made from the settings once the lifespan has read them."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import Scope

from ..problems import ProblemBody
from ..telemetry import routes
from ..web.access import Access, Identify, Keys
from ..web.proxies import BehindProxy
from ..web.rules import Rules
from ..web.state import provided
from .lifespan import Runtime, open_runtimes
from .settings import KitSettings

_CHATS = ("/v1/chat", "/v1/chat/completions")  # [agent]


async def caller_by_key(connection: HTTPConnection) -> str:
    """The caller whose bearer key is in APP_CALLERS or APP_API_KEYS. Anyone else gets a 401.

    If no keys are set, everybody is the caller "", unless APP_AUTH is `custom`.
    """
    runtime = provided(connection, Runtime)
    if not runtime.settings.has_keys and runtime.settings.auth != "custom":
        return ""
    return _keys_of(runtime).caller(connection.headers.get("authorization", ""))


@lru_cache(maxsize=1)
def _keys_of(runtime: Runtime[KitSettings]) -> Keys:
    settings = runtime.settings
    return Keys((key.get_secret_value() for key in settings.api_keys), settings.keys_by_name())


def rules_from_settings(
    identify: Identify = caller_by_key,
    *,
    public: Collection[str] = (),
    problem_formats: Mapping[str, Callable[[ProblemBody], object]] | None = None,
) -> Callable[[Scope], Rules]:
    """The rules to pass to `protect`, in an app whose lifespan uses `open_runtime`.

    `identify` is awaited for every request, except the probes, the paths in `public` and routes
    that are marked public.
    """

    @lru_cache(maxsize=1)
    def rules_for(runtime: Runtime[KitSettings]) -> Rules:
        settings = runtime.settings
        any_host = bool(settings.has_keys or settings.auth)
        return Rules(
            budget=settings.request_budget,
            budgets=dict.fromkeys(_CHATS, settings.budget_of_a_chat()),  # [agent]
            cancel_grace=settings.cancel_grace,
            heartbeat=settings.heartbeat,
            max_body_bytes=settings.max_body_bytes,
            drain=runtime.drain,
            access=Access(identify, any_host, frozenset(public), settings.cors_origins),
            admit=runtime.admission,
            outermost=_outermost(settings),
            probes=routes.PATHS,
            problem_formats=problem_formats or {},
            on_end=runtime.request_ended,
        )

    def rules_for_request(scope: Scope) -> Rules:
        # A server passes the lifespan's state to each request. httpx's ASGITransport does not.
        if "state" not in scope and (runtime := open_runtimes.get(scope["app"])):
            scope["state"] = runtime.state.copy()
        return rules_for(provided(scope, Runtime))

    return rules_for_request


def _outermost(settings: KitSettings) -> list[Middleware]:
    proxy = Middleware(BehindProxy, settings.trusted_proxies, settings.root_path)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials="*" not in settings.cors_origins,  # Never cookies from any site at all.
        expose_headers=["x-request-id", "retry-after", "x-should-retry", "content-disposition"],
    )
    return [proxy, cors] if settings.cors_origins else [proxy]
