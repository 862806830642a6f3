"""Export traces as the standard OTEL_* variables say, or refuse by name one that we cannot obey."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.propagators.composite import CompositePropagator

from ..telemetry import traces
from .environment import SettingsError, require_extra

_FLUSH_TIMEOUT = 0.3


def traces_are_wanted() -> bool:
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    if exporter not in ("", "otlp"):
        raise SettingsError("OTEL_TRACES_EXPORTER: must be otlp or none")
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return exporter == "otlp" or any(map(os.environ.get, endpoints))


@contextmanager
def exporting(name: str) -> Iterator[None]:
    require_extra("otel", "OTEL_EXPORTER_OTLP_ENDPOINT", "opentelemetry.exporter.otlp.proto.http")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    class HideQuery(SpanProcessor):
        def on_start(self, span: Span, parent_context: object = None) -> None:
            if "url.query" in (span.attributes or ()):  # FastAPI records what users search for.
                span.set_attribute("url.query", "REDACTED")

    _check_protocol()
    _choose_propagators()
    resource = Resource.create({"service.name": name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(HideQuery())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    traces.tracer = provider.get_tracer(traces.__name__)
    try:
        yield
    finally:
        traces.tracer = None
        # The SDK's own exit hook would wait out its retries against a dead collector.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_TIMEOUT)


def _check_protocol() -> None:
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    given = next(filter(os.environ.get, variables), None)
    if given and os.environ[given].strip() != "http/protobuf":
        raise SettingsError(f"{given}: only http/protobuf is spoken, which is usually on port 4318")


def _choose_propagators() -> None:
    """OpenTelemetry reads the variable when it is imported, which is before `.env` is."""
    if not (names := os.environ.get("OTEL_PROPAGATORS", "").replace(",", " ").split()):
        return
    installed = entry_points(group="opentelemetry_propagator")
    if missing := set(names) - installed.names - {"none"}:
        raise SettingsError(f"OTEL_PROPAGATORS: {missing.pop()} is misspelled, or not installed")
    chosen = [] if "none" in names else [installed[name].load()() for name in names]
    propagate.set_global_textmap(CompositePropagator(chosen))
