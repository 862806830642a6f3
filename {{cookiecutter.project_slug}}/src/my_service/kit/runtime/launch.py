"""What happens outside the event loop: settings, logs, the listener, signals, the exit status."""

import os
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec

import anyio

from ... import NAME, service
from ..concurrency.signals import Stop
from ..concurrency.unwrap import unwrap_single
from ..telemetry import logs, traces
from ..upstream.transports import TransportSettingError
from .environment import SettingsError, load_settings, read_environment, require_extra
from .server import listen
from .settings import Settings


def launch(*, demo: bool) -> int:
    logs.configure_logs("info")
    try:
        with logs.sink.running(), ExitStack() as stack, unwrap_single():
            return _run(stack, demo=demo)
    except (SettingsError, TransportSettingError) as error:
        print(f"{NAME}: {error}", file=sys.stderr)
        return 2


def _run(stack: ExitStack, *, demo: bool) -> int:
    given: Mapping[str, object] = read_environment()
    extras: list[service.Extra] = []
    if demo:
        from ...demo import practice, shop

        practice_url, given = stack.enter_context(practice.open_practice(given))
        extras.append(partial(shop.open_shop, practice_url))
    settings = load_settings(given)
    logs.configure_logs(settings.log_level)
    if traces.wanted():
        require_extra(
            "otel", "OTEL_EXPORTER_OTLP_ENDPOINT", "opentelemetry.exporter.otlp.proto.http"
        )
        stack.enter_context(traces.exporting())
    _raise_file_limit()
    listener = stack.enter_context(_listen(settings))
    if demo:
        print(
            practice.welcome(service.url_of(listener), needs_key=bool(settings.api_keys)),
            flush=True,
        )

    uvloop = settings.backend == "asyncio" and find_spec("uvloop") is not None
    waits = settings.drain_delay + settings.drain_timeout
    with Stop(waits=waits, cleanup=settings.cleanup_timeout) as stop:
        anyio.run(
            service.run,
            settings,
            listener,
            stop,
            extras,
            backend=settings.backend,
            backend_options={"use_uvloop": True} if uvloop else {},
        )
    return 1 if stop.failed else 0


def _listen(settings: Settings) -> socket.socket:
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
