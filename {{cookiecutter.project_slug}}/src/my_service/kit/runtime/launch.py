"""What happens outside the event loop: settings, logs, the listener, signals, the exit status."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import anyio
from fastapi import FastAPI

from ..concurrency.signals import Stop
from ..telemetry import logs
from .environment import SettingsError, as_variables, load_settings, read_environment
from .process import observing
from .server import listen
from .serving import StartFailed, serve
from .settings import KitSettings
from .start_errors import describe_failure

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Demo:
    defaults: Mapping[str, object]
    """Settings that a variable may change."""
    overrides: Mapping[str, object]
    """Settings that none can."""
    welcome: Callable[[str, KitSettings], str]
    """What to print, given the service's URL, once it is serving."""


def launch(
    app: FastAPI, kind: type[KitSettings], demo: AbstractContextManager[Demo] | None = None
) -> int:
    """Serve the app until a signal, and return the exit status. Call it from the main thread."""
    logging.root.handlers.clear()  # Some libraries add one of their own as they are imported.
    logging.captureWarnings(True)
    logs.configure_logs("info")
    try:
        with logs.sink.running(), ExitStack() as stack:
            given = read_environment()
            practice = stack.enter_context(demo) if demo else None
            if practice is not None:
                given = as_variables(practice.defaults) | given | as_variables(practice.overrides)
            settings = load_settings(kind, given)
            stack.enter_context(observing(app.title, settings))
            return _run(app, settings, practice)
    except SettingsError as error:
        print(f"{app.title}: {error}", file=sys.stderr)
        return 2


def _run(app: FastAPI, settings: KitSettings, demo: Demo | None) -> int:
    def announce(url: str) -> None:
        if demo is not None:
            print(demo.welcome(url, settings), flush=True)

    _raise_file_limit()
    uvloop = settings.backend == "asyncio" and find_spec("uvloop") is not None
    waits = settings.drain_delay + settings.drain_timeout
    with _listen(settings) as listener, Stop(waits=waits, cleanup=settings.cleanup_timeout) as stop:
        try:
            anyio.run(
                partial(serve, app, settings, listener, stop, announce),
                backend=settings.backend,
                backend_options={"use_uvloop": True} if uvloop else {},
            )
        except StartFailed as failed:
            cause = failed.__cause__ or failed
            log.debug("the start failed", exc_info=cause)
            raise SettingsError(describe_failure(cause, settings)) from None
    return 1 if stop.failed else 0


def _listen(settings: KitSettings) -> socket.socket:
    try:
        return listen(settings.host, settings.port)
    except OSError as error:
        reason = error.strerror if (error.errno or 0) <= 0 else os.strerror(error.errno or 0)
        where = f"{settings.host}:{settings.port} (APP_HOST, APP_PORT)"
        raise SettingsError(f"cannot listen on {where}: {reason}") from None


def _raise_file_limit() -> None:
    """The usual soft limit, 1024 or less, runs out before APP_MAX_REQUESTS does."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, 10240):  # macOS reports a hard limit that it will not grant.
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                return
