"""Probes and metrics. They answer however loaded the service is, and need no key."""

from dataclasses import dataclass, field

import anyio
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..concurrency.drain import Drain, ShuttingDown
from ..concurrency.signals import Stop
from ..problems import Problem
from ..web.state import provided
from . import metrics

PATHS = frozenset({"/healthz", "/readyz", "/metrics"})

router = APIRouter(tags=["operations"])


@dataclass(frozen=True)
class Health:
    drain: Drain
    stop: Stop
    # A thread of its own, so that a scrape never waits behind the threads of `def` routes.
    scrapes: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(1))


@router.get("/healthz")
async def liveness(request: Request) -> dict[str, str]:
    health = provided(request, Health)
    # `serve` is already shutting down by now. Another server needs its orchestrator to restart it.
    if health.stop.failed and not health.stop.handles_signals:
        raise Problem(503, "unavailable", "a background task has crashed")
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(request: Request) -> dict[str, str]:
    if provided(request, Health).drain.draining:
        raise ShuttingDown
    return await liveness(request)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def prometheus(request: Request) -> Response:
    metrics.tasks.set(len(anyio.get_running_tasks()))
    limiter = provided(request, Health).scrapes
    text = await anyio.to_thread.run_sync(generate_latest, limiter=limiter)  # It reads /proc.
    return Response(text, media_type=CONTENT_TYPE_LATEST)
