"""What production adds to a service: a request id, a JSON log line and Prometheus metrics."""

import time
import uuid

import structlog
from prometheus_client import Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

structlog.configure(
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
    logger_factory=structlog.WriteLoggerFactory(),
    cache_logger_on_first_use=True,
)
log = structlog.get_logger()
requests = Counter("requests", "Requests", ["route", "status"])
latency = Histogram("request_seconds", "Time to a reply's end", ["route"])


class Observing:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        identifier = dict(scope["headers"]).get(b"x-request-id") or uuid.uuid4().hex.encode()
        structlog.contextvars.bind_contextvars(request_id=identifier.decode())
        began, status = time.perf_counter(), 500

        async def with_the_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identifier)]
            await send(message)

        try:
            await self.app(scope, receive, with_the_id)
        finally:
            route, seconds = getattr(scope.get("route"), "path", ""), time.perf_counter() - began
            requests.labels(route, status).inc()
            latency.labels(route).observe(seconds)
            log.info("request", method=scope["method"], route=route, status=status, seconds=seconds)
