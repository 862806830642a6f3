"""OpenTelemetry traces, sent only if the standard OTEL_* variables name a collector."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

_FLUSH_TIMEOUT = 0.3


def wanted() -> bool:
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return exporter == "otlp" or any(map(os.environ.get, endpoints))


@contextmanager
def exporting(name: str) -> Iterator[None]:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    class HideQuery(SpanProcessor):
        def on_start(self, span: Span, parent_context: object = None) -> None:
            if "url.query" in (span.attributes or ()):  # FastAPI records what users search for.
                span.set_attribute("url.query", "REDACTED")

    os.environ.setdefault("OTEL_SERVICE_NAME", name)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(HideQuery())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # The SDK's own exit hook would wait out its retries against a dead collector.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_TIMEOUT)
