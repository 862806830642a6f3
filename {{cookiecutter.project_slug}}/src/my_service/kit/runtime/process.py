"""Settings that apply to the whole process, whichever server runs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..telemetry import logs, metrics
from .exporting import exporting, traces_are_wanted
from .settings import KitSettings


@contextmanager
def observing(name: str, settings: KitSettings) -> Iterator[None]:
    """Set the log level, and export traces if the OTEL_* variables name a collector."""
    logs.configure_logs(settings.log_level)
    metrics.dropped_logs.set_function(lambda: logs.sink.dropped)
    with ExitStack() as stack:
        if traces_are_wanted():
            stack.enter_context(exporting(name))
        yield
