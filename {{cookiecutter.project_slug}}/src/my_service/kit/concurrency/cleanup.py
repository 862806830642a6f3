"""Cleanup that runs although the task is cancelled, and cannot hang it."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import anyio

from .arguments import check_duration

log = logging.getLogger(__name__)


def bounded_cleanup(seconds: float, name: str) -> AbstractContextManager[None]:
    """Let the block's awaits run although the task is cancelled. Use it in `finally`.

    After `seconds` the block is abandoned with a warning. An error in it is logged and not raised,
    so the caller still sees the error or cancellation that led here. For a step that must not stop
    half-way, use `run_to_end`. No shield outlasts a crash.
    """
    check_duration(seconds)
    return _bounded(seconds, name)


@contextmanager
def _bounded(seconds: float, name: str) -> Iterator[None]:
    try:
        with anyio.move_on_after(seconds, shield=True) as scope:
            yield
    except Exception:
        log.exception("cleanup of %s failed", name)
    else:
        if scope.cancelled_caught:
            log.warning("cleanup of %s gave up after %g s", name, seconds)
