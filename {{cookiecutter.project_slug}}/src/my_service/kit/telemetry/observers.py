"""Turn what the lower layers report into log lines, metrics and spans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import anyio
import httpx
import structlog
from opentelemetry import trace

from ..concurrency.deadlines import CallTimeout
from ..upstream.policy import End, Observer
from ..web.rules import Visit
from . import metrics, traces

log = structlog.get_logger()

# Cached, because `labels()` takes a lock and validates its arguments on every call.
_calls, _requests = cache(metrics.calls.labels), cache(metrics.requests.labels)
_latency = cache(metrics.latency.labels)


def request_ended(visit: Visit) -> dict[str, Any]:
    """Write the request's one log line and its metrics, and return the line's fields."""
    # The route's pattern and not the path, which is unbounded and may hold private text.
    route = getattr(visit.scope.get("route"), "path", "none")
    seconds, problem = anyio.current_time() - visit.began, visit.problem
    outcome = problem.code if problem else "done"
    _requests(route, outcome).inc()
    _latency(route).observe(seconds)
    fields = {
        "method": visit.scope.get("method", "WEBSOCKET"),
        "route": route,
        "status": visit.status,
        "outcome": outcome,
        "seconds": round(seconds, 4),
    }
    if visit.client_left:
        fields["client_left"] = True
    if problem is not None and (problem.status >= 500 or problem.status == 424):
        fields["detail"] = problem.detail
    log.info("request", **fields)
    return fields


class CallObserver(Observer):
    def begin(self, name: str, request: httpx.Request, headers: dict[str, str]) -> End:
        return partial(_call_ended, name, traces.start_http_span(name, request, headers))

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            _call_ended(name, None, error, None)
            raise
        _call_ended(name, None, None, None)

    def retry(self, name: str) -> None:
        metrics.retries.labels(name).inc()

    def pool(self, name: str, in_use: Callable[[], int]) -> None:
        metrics.pool_use.labels(name).set_function(in_use)


def _call_ended(
    name: str, span: trace.Span | None, error: BaseException | None, status: int | None
) -> None:
    if isinstance(error, Exception):
        outcome = "timed_out" if isinstance(error, CallTimeout) else "failed"
    else:
        outcome = "done" if error is None else "cancelled"
    _calls(name, outcome).inc()
    if span is not None:
        span.set_attribute("outcome", outcome)
        traces.end_http_span(span, error, status)
