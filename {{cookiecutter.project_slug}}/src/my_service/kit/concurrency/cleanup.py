"""Cleanup that needs more than the grace, or runs where there is none, and cannot hang its task."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import anyio

from .arguments import check_duration
from .grace import cancel_once

log = logging.getLogger(__name__)


def bounded_cleanup(seconds: float, name: str) -> AbstractContextManager[None]:
    """Let the block's awaits run although the task is cancelled. Use it in `finally`.

    Under the kit's own scopes, ordinary cleanup does not need it. It is for cleanup that may take
    longer than the grace, for plain anyio scopes, and for trio.

    After `seconds` the block is cancelled with a warning. An error in it is logged and not raised,
    so the caller still sees the error or cancellation that led here. For a step that must not stop
    half-way, use `run_to_end`. No shield outlasts a crash.
    """
    check_duration(seconds)
    return _bounded(seconds, name)


@contextmanager
def _bounded(seconds: float, name: str) -> Iterator[None]:
    scope = anyio.move_on_after(seconds, shield=True)
    try:
        with cancel_once(scope):
            yield
    except Exception:
        log.exception("cleanup of %s failed", name)
    else:
        if scope.cancelled_caught:
            log.warning("cleanup of %s gave up after %g s", name, seconds)
