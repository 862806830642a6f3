"""Open the resources, wire the features, serve, and stop in order."""

import gc
import socket
from contextlib import AsyncExitStack
from functools import partial

import anyio
import structlog

from .agent.wiring import open_agent  # [agent]
from .app import create_app
from .audit import open_audit
from .concurrency.drain import Drain
from .concurrency.signals import Stop
from .concurrency.stalls import watch_for_stalls
from .settings import Settings
from .storage.wiring import open_storage  # [storage]
from .telemetry import metrics
from .telemetry.observers import CallObserver
from .upstream.client import Policy, open_upstream
from .web.server import open_server

log = structlog.get_logger()


async def run(settings: Settings, listener: socket.socket, stop: Stop) -> None:
    drain = Drain(settings.max_requests)
    policy = Policy(
        timeout=settings.call_timeout,
        attempts=settings.max_attempts,
        max_connections=settings.max_connections,
        max_bytes=settings.max_body_bytes,
        observer=CallObserver(),
    )
    async with anyio.create_task_group() as background, AsyncExitStack() as resources:
        resources.callback(background.cancel_scope.cancel)
        enter = resources.enter_async_context
        app = create_app(settings, drain, await enter(open_audit(settings, policy)))
        app.state.sources = {
            name: await enter(open_upstream(name, url, policy))
            for name, url in settings.sources.items()
        }
        # [agent:start]
        app.state.agent = await enter(open_agent(settings, policy, app.state.sources, stop))
        # [agent:end]
        app.state.storage = await enter(open_storage(settings, app.state.agent, stop))  # [storage]
        stalls = partial(watch_for_stalls, metrics.loop_lag.observe)
        background.start_soon(stop.supervise, "stall watch", stalls)
        gc.freeze()  # What start-up built stays for good, so collections need not walk it.
        # Fewer young collections, which find only live requests, but full ones just as often.
        gc.set_threshold(5000, 3, 3)

        log.info("serving", url=url_of(listener), backend=settings.backend)
        async with open_server(app, listener, send_timeout=settings.send_timeout) as server:
            await stop.wait()

            drain.draining = True
            log.info("shutdown: failing readiness", in_flight=drain.in_flight)
            await stop.allow(settings.drain_delay)

            server.close_listener()
            log.info("shutdown: draining", in_flight=drain.in_flight)
            await stop.allow(settings.drain_timeout, server.wait_closed)

            log.info("shutdown: cancelling", in_flight=drain.in_flight)
            cleanup_deadline = anyio.current_time() + settings.cleanup_timeout
            drain.cancel()
            server.connections.tighten(keep_alive=0, send_timeout=settings.cleanup_timeout / 2)

        log.info("shutdown: closing resources", in_flight=drain.in_flight)
        background.cancel_scope.deadline = cleanup_deadline


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
