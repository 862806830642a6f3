"""Cleanup that runs although the task is cancelled, and cannot hang it."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import anyio

from .arguments import check_duration

log = logging.getLogger(__name__)


def bounded_cleanup(seconds: float, name: str) -> AbstractContextManager[None]:
    """Shield the block from cancellation for at most `seconds`. Use it in `finally`.

    Giving up and failing are logged, not raised, so the error in flight is the one that the
    caller sees. Work that must happen does not belong here: no shield outlasts a crash.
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
