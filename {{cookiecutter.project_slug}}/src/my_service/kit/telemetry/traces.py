"""OpenTelemetry spans, under its conventions' names. They are made only while they are exported.

An error's text may quote a user's, and a URL may hold a key, so no span gets either.
"""

# [agent:start]
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# [agent:end]
import httpx
from opentelemetry import propagate, trace

tracer: trace.Tracer | None = None
"""Set by `exporting`."""


def start_http_span(
    name: str, request: httpx.Request, headers: dict[str, str]
) -> trace.Span | None:
    if tracer is None:
        return None
    url = request.url
    attributes: dict[str, str | int] = {
        "http.request.method": request.method,
        "server.address": url.host,
        "server.port": url.port or (443 if url.scheme == "https" else 80),
        "url.full": f"{url.scheme}://{url.netloc.decode()}/REDACTED",
        "peer.service": name,
    }
    span = tracer.start_span(request.method, kind=trace.SpanKind.CLIENT, attributes=attributes)
    propagate.inject(headers, trace.set_span_in_context(span))
    return span


def end_http_span(span: trace.Span, error: BaseException | None, status: int | None) -> None:
    if status is not None:
        span.set_attribute("http.response.status_code", status)
    if isinstance(error, Exception):
        _mark_as_failed(span, str(status) if status and status >= 400 else type(error).__name__)
    span.end()


# [agent:start]
@contextmanager
def gen_ai_span(
    name: str, about: Mapping[str, str], *, is_remote: bool = False
) -> Iterator[trace.Span]:
    if tracer is None:
        yield trace.INVALID_SPAN
        return
    with tracer.start_as_current_span(
        name,
        kind=trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL,
        attributes={f"gen_ai.{key}": value for key, value in about.items()},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            _mark_as_failed(span, type(error).__name__)
            raise


# [agent:end]
def _mark_as_failed(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)
