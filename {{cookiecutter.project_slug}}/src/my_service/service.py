"""Open the resources, wire the features, serve, and stop in order."""

import gc
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial

import anyio
import structlog
from fastapi import FastAPI

from .agent.wiring import open_agent  # [agent]
from .app import create_app
from .audit import open_audit
from .kit.agent.foreign import stoppable  # [agent]
from .kit.agent.repeats import Repeats  # [agent]
from .kit.agent.shelf import MemoryShelf  # [agent]
from .kit.concurrency.drain import Drain
from .kit.concurrency.signals import Stop
from .kit.concurrency.stalls import watch_for_stalls
from .kit.runtime.server import open_server
from .kit.runtime.settings import Settings
from .kit.storage.steps import DatabaseShelf  # [storage]
from .kit.storage.wiring import open_storage  # [storage]
from .kit.telemetry import metrics
from .kit.telemetry.observers import CallObserver
from .kit.upstream.client import Policy, open_upstream

log = structlog.get_logger()

Extra = Callable[[FastAPI], AbstractAsyncContextManager[object]]
"""Adds to the app for as long as it is served."""


async def run(
    settings: Settings, listener: socket.socket, stop: Stop, extras: Sequence[Extra] = ()
) -> None:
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
        agent = await enter(open_agent(settings, policy, app.state.sources, stop))
        app.state.agent, app.state.repeats = stoppable(agent), Repeats(MemoryShelf())
        # [agent:end]
        # [storage:start]
        app.state.storage = storage = await enter(open_storage(settings, app.state.agent, stop))
        app.state.repeats = Repeats(DatabaseShelf(storage.database))
        # [storage:end]
        for extra in extras:
            await enter(extra(app))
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

            async def wait_for_work() -> None:
                await server.wait_closed()
                await drain.wait_idle()
                await storage.runner.wait_for_effects()  # [storage]

            server.close_listener()
            storage.runner.drain.draining = True  # [storage]
            log.info("shutdown: draining", in_flight=drain.in_flight)
            await stop.allow(settings.drain_timeout, wait_for_work)

            log.info("shutdown: cancelling", in_flight=drain.in_flight)
            cleanup_deadline = anyio.current_time() + settings.cleanup_timeout
            drain.cancel()
            server.connections.tighten(keep_alive=0, send_timeout=settings.cleanup_timeout / 2)

        log.info("shutdown: closing resources", in_flight=drain.in_flight)
        background.cancel_scope.deadline = cleanup_deadline


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
