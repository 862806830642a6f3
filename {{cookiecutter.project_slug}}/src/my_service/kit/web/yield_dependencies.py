"""Keep a deadline from undoing a `yield` dependency's commit, and its cleanup from hanging."""

import logging
from functools import cache, partial

import anyio
from starlette.background import BackgroundTask
from starlette.types import Scope

from .exchange import Exchange, current_visit

log = logging.getLogger(__name__)

CLEANUP_TIME = 3.0
# Where FastAPI keeps the shields that it puts around that cleanup. It has no public name for them.
_SHIELDS = "fastapi_async_cleanup_scopes"
_LOOK_EVERY = 0.25


@cache
def contain_background_tasks() -> None:
    """Stop the cancellation of a background task from reaching its request's dependencies.

    They close after it, and would roll back a write that the client has been told is done. No
    middleware runs between the two, so the class is changed. It acts only in a protected request.
    """
    call = BackgroundTask.__call__

    async def call_contained(self: BackgroundTask) -> None:
        exchange = current_visit()
        if isinstance(exchange, Exchange) and exchange.status is not None:
            await exchange.run_background_task(partial(call, self))
        else:
            await call(self)

    BackgroundTask.__call__ = call_contained  # type: ignore[method-assign]


def share_shields(scope: Scope) -> None:
    """Call it before the app, so that a middleware's copy of the scope has the same ones."""
    scope[_SHIELDS] = {}


async def limit_cleanup(scope: Scope) -> None:
    """For work that is past its deadline. Runs until it is cancelled.

    FastAPI shields a dependency's cleanup with no limit, so one that hung would keep its request
    in flight for ever. This lifts a shield that has been up for `CLEANUP_TIME`. FastAPI raises it
    again for the next dependency.
    """
    up_for = 0.0
    while True:
        await anyio.sleep(_LOOK_EVERY)
        shields = [each for each in scope[_SHIELDS].values() if each.shield]
        up_for = up_for + _LOOK_EVERY if shields else 0.0
        if up_for > CLEANUP_TIME:
            log.warning("the cleanup of a dependency gave up after %g s", CLEANUP_TIME)
            up_for = 0.0
            for each in shields:
                each.shield = False
