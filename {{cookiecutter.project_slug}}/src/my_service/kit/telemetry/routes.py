"""Probes and metrics. They answer however loaded the service is, and need no key."""

import anyio
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..concurrency.drain import Drain, ShuttingDown
from . import logs, metrics

PATHS = frozenset({"/healthz", "/readyz", "/metrics"})


def create_router(drain: Drain) -> APIRouter:
    router = APIRouter(tags=["operations"])
    metrics.in_flight.set_function(lambda: drain.in_flight)
    metrics.dropped_logs.set_function(lambda: logs.sink.dropped)

    @router.get("/healthz")
    async def liveness() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    async def readiness() -> dict[str, str]:
        if drain.draining:
            raise ShuttingDown
        return {"status": "ok"}

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def prometheus() -> Response:
        metrics.tasks.set(len(anyio.get_running_tasks()))
        # The process collector reads files. The limiter keeps it clear of users' threads.
        text = await anyio.to_thread.run_sync(generate_latest, limiter=scrapes)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    scrapes = anyio.CapacityLimiter(1)
    return router
