"""The rules for every request, those that a route sets for itself, and how a request finds them."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol, TypeVar

from fastapi import APIRouter, params
from fastapi.routing import iter_route_contexts
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Host, Match, Mount, Router
from starlette.types import Scope

from ..concurrency.arguments import check_limit
from ..concurrency.drain import Drain
from ..concurrency.grace import DEFAULT_GRACE
from ..problems import Problem, ProblemBody

T = TypeVar("T")
Target = TypeVar("Target")

_ATTRIBUTE = "__route_rules__"


class Gate(Protocol):
    async def check(self, scope: Scope, *, public: bool) -> str:
        """Return the caller, or raise the error that refuses the request."""


class Visit(Protocol):
    """A request or a WebSocket session, as the logs see it."""

    scope: Scope
    request_id: str
    caller: str
    began: float
    status: int | None
    problem: Problem | None

    @property
    def client_left(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What `protect` applies to every request. Durations are seconds."""

    budget: float = 120
    """For one request, upload included. Each of its background tasks gets as much again."""
    budgets: Mapping[str, float] = field(default_factory=dict)
    """For routes whose budget, unlike one in `route_rules`, is not known until the app starts.

    The key is the path that the route declares, whatever prefix it is included or mounted under.
    """
    cancel_grace: float = DEFAULT_GRACE
    """How long cancelled work may go on awaiting, to clean up."""
    heartbeat: float = 10
    """How long an `EventStream` may be silent before it sends a comment."""
    max_body_bytes: int | None = None
    """For a request's body, and for one WebSocket message."""
    drain: Drain = field(default_factory=Drain)
    """Limits the requests in flight, and lets shutdown wait for them and cancel them."""
    access: Gate | None = None
    """Who may call. With None, anyone."""
    admit: Callable[[Visit, float], AbstractContextManager[object]] = lambda *_: nullcontext()
    """Around the app, once the caller is known. It is also given the limit on the body."""
    outermost: Sequence[Middleware] = ()
    """Middleware that comes before these rules. All of the app's own comes after them."""
    probes: Collection[str] = ()
    """Paths at which a GET is public, and is never shed, drained or passed to `on_end`."""
    problem_formats: Mapping[str, Callable[[ProblemBody], object]] = field(default_factory=dict)
    """For routes whose clients look for an error in a shape of their own. Keyed like `budgets`."""
    on_end: Callable[[Visit], object] = lambda visit: None
    """Called once for each request, when all its work has ended. It must not block."""


@dataclass(frozen=True)
class RouteRules:
    """None leaves a rule to the enclosing router, and in the end to `Rules`."""

    budget: float | None = None
    max_body_bytes: int | None = None
    cancel_on_disconnect: bool | None = None
    public: bool | None = None
    # The rest are facts about the route, which nobody sets.
    declared_path: str | None = None
    has_body_parameter: bool | None = None


async def _nothing() -> None:
    pass


class route_rules(params.Depends):
    """Change the rules for one route or router. They may raise a limit as well as lower it.

        @router.post("/import")
        @route_rules(budget=600, max_body_bytes=500_000_000)
        async def import_all(request: Request): ...

        hooks = APIRouter(dependencies=[route_rules(public=True)])
        app.mount("/static", route_rules(public=True)(StaticFiles(directory="static")))

    The rule that is nearest to the route wins. A `public` route is served to anyone, with no
    caller. A WebSocket has no `budget` unless it sets one here. The decorator marks the function,
    so for one that serves several routes, put the rules in each route's `dependencies`.

    By default a client that leaves, or whose `X-Request-Timeout-Ms` runs out, cancels a GET, HEAD
    or OPTIONS handler, and any other handler runs to its end. Pass `cancel_on_disconnect=True`
    for a POST or a WebSocket that can stop at any `await`, and `False` for a GET that writes.
    """

    needed_at_the_start: ClassVar[bool] = False
    """Until some route has a rule that applies from a request's start, none is looked up then."""
    __signature__ = inspect.Signature()  # So that it also works inside `Depends(...)`.

    def __init__(
        self,
        *,
        budget: float | None = None,
        max_body_bytes: int | None = None,
        cancel_on_disconnect: bool | None = None,
        public: bool | None = None,
    ) -> None:
        if budget is not None and not budget > 0:
            raise ValueError(f"budget must be more than 0 seconds, not {budget}")
        if max_body_bytes is not None:
            check_limit(max_body_bytes, "max_body_bytes")
        super().__init__(_nothing)
        setattr(self, _ATTRIBUTE, RouteRules(budget, max_body_bytes, cancel_on_disconnect, public))
        if (budget, max_body_bytes, public) != (None, None, None):
            route_rules.needed_at_the_start = True

    def __call__(self, target: Target = _nothing) -> Target:  # type: ignore[assignment]
        if isinstance(target, APIRouter):
            raise TypeError("for a router, write APIRouter(dependencies=[route_rules(...)])")
        if target is not _nothing:
            setattr(target, _ATTRIBUTE, _merged([target, self]))
        return target


def rules_at_the_start(scope: Scope) -> RouteRules:
    """The same as `rules_of_route`, if any route sets a budget, a body limit or `public`."""
    return rules_of_route(scope) if route_rules.needed_at_the_start else _NONE


def for_route(by_path: Mapping[str, T], scope: Scope) -> T | None:
    """The value for this request's route, under any prefix. `scope` must not have been routed."""
    path = route_path(scope)
    if path not in by_path and path.endswith(tuple(by_path)):
        path = rules_of_route(scope).declared_path or path
    return by_path.get(path)


def rules_of_route(scope: Scope) -> RouteRules:
    """Those of the route that this request will reach. `scope` must not have been routed yet."""
    routes = scope["app"].routes
    holders = list(_holders(routes, scope))
    if not holders and scope.get("method") == "HEAD":  # FastAPI answers it with the GET handler.
        holders = list(_holders(routes, {**scope, "method": "GET"}))
    if not holders and scope["app"].router.redirect_slashes:  # It will only be redirected there.
        path = scope["path"]
        other = path.rstrip("/") if path.endswith("/") else f"{path}/"
        holders = list(_holders(routes, {**scope, "path": other}))
    return _merged(holders)


_NONE = RouteRules()


def _holders(routes: Sequence[BaseRoute], scope: Scope) -> Iterator[object]:
    """All that may have rules for this request, from the outermost router to the handler."""
    # An included router can rule itself out quickly, which spares a look at each of its routes.
    first = next((each for each in routes if each.matches(scope)[0] is Match.FULL), None)
    for route in iter_route_contexts([first] if first else []):
        match, found = route.matches(scope)
        if match is Match.FULL:
            for dependency in getattr(route, "dependencies", ()):
                yield from (dependency, dependency.dependency)
            yield found.get("endpoint")
            yield RouteRules(
                declared_path=getattr(route.original_route, "path", None),
                has_body_parameter=getattr(route, "body_field", None) is not None,
            )
            if (mounted := app_mounted_at(route.original_route)) is not None:
                yield from _holders(mounted.routes, {**scope, **found})
            return


def _merged(holders: Sequence[object]) -> RouteRules:
    chosen: dict[str, Any] = {}
    for holder in holders:
        if isinstance(rules := getattr(holder, _ATTRIBUTE, holder), RouteRules):
            given = ((each.name, getattr(rules, each.name)) for each in fields(rules))
            chosen |= {name: value for name, value in given if value is not None}
    return RouteRules(**chosen) if chosen else _NONE


def app_mounted_at(route: BaseRoute) -> Starlette | Router | None:
    """It looks through middleware, which by convention keeps what it wraps in `app`."""
    app: object = route.app if isinstance(route, Mount | Host) else None
    while not (app is None or isinstance(app, Starlette | Router)):
        app = getattr(app, "app", None)
    return app


def route_path(scope: Scope) -> str:
    """The path as the app's routes see it, without a prefix such as APP_ROOT_PATH."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return (path[len(prefix) :] or "/") if prefix and f"{path}/".startswith(f"{prefix}/") else path
