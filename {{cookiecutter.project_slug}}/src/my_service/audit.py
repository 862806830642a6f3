"""Report each finished request to APP_AUDIT_URL: the example of work that outlives a request."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from .kit.concurrency.workers import QueueFull, open_workers
from .kit.context import request_id
from .kit.runtime.settings import Settings
from .kit.telemetry.observers import request_ended
from .kit.upstream.client import Policy, open_upstream
from .kit.upstream.errors import UpstreamError
from .kit.web.exchange import Exchange

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_audit(
    settings: Settings, policy: Policy
) -> AsyncIterator[Callable[[Exchange], object]]:
    """Yield what to call when a request ends. Delivery is best effort."""
    if settings.audit_url is None:
        yield request_ended
        return
    async with (
        open_upstream("audit", settings.audit_url, policy) as receiver,
        open_workers(limit=16, drain_timeout=settings.cleanup_timeout, carry=[request_id]) as jobs,
    ):

        async def deliver(record: dict[str, object]) -> None:
            try:
                await receiver.call("POST", "", lambda reply: reply.read(), json=record)
            except (UpstreamError, TimeoutError) as error:
                log.warning("an audit record was lost: %s", error)

        def on_end(exchange: Exchange) -> None:
            try:
                jobs.submit(deliver, {**request_ended(exchange), "request_id": exchange.request_id})
            except QueueFull:
                log.warning("an audit record was lost: the queue is full")

        yield on_end
