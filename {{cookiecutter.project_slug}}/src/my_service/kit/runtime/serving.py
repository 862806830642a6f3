"""Start the app, serve it, and stop in order. `_drain` is the whole of graceful shutdown."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import structlog
from starlette.types import ASGIApp, Message

from ..concurrency.grace import cancel_once
from ..concurrency.signals import Stop
from ..concurrency.stalls import watch_for_stalls
from ..concurrency.unwrap import unwrap_single
from ..telemetry import metrics
from .heap import sweep_after_large_work, tune_the_heap
from .lifespan import Runtime, served
from .server import Server, open_server
from .settings import KitSettings

log = structlog.get_logger()


class StartFailed(Exception):
    """The app's lifespan raised the error that is this one's cause."""


async def serve(
    app: ASGIApp,
    settings: KitSettings,
    listener: socket.socket,
    stop: Stop,
    announce: Callable[[str], object],
) -> None:
    """Return after a signal, once everything has been drained and closed."""
    runtime, signalled, started = Runtime(settings, stop), anyio.Event(), False
    served.set(runtime)

    async def watch_for_a_signal() -> None:
        await stop.wait()
        signalled.set()
        if not started:  # There is nothing to drain, and a resource may be slow to open.
            group.cancel_scope.cancel()

    async def serve_until_signalled(state: dict[str, Any]) -> None:
        async with open_server(app, state, listener, settings) as server:
            log.info("serving", url=url_of(listener), backend=settings.backend)
            announce(url_of(listener))
            await signalled.wait()
            await _drain(runtime, server)
        log.info("shutdown: closing resources", in_flight=runtime.drain.in_flight)

    async def once_started(state: dict[str, Any]) -> None:
        nonlocal started
        started = True
        tune_the_heap()
        # Not before now: start-up may block the loop with imports, and delays nobody by it.
        stalls = partial(watch_for_stalls, metrics.loop_lag.observe)
        group.start_soon(stop.supervise, "stall watch", stalls)
        sweeps = partial(sweep_after_large_work, runtime.admission.memory)
        group.start_soon(stop.supervise, "memory sweep", sweeps)
        await _drain_if_cancelled(partial(serve_until_signalled, state), stop)

    try:
        with unwrap_single():
            async with anyio.create_task_group() as group:
                group.start_soon(watch_for_a_signal)
                await _within_lifespan(app, once_started)
                group.cancel_scope.cancel()
    except Exception as error:
        if not started:
            raise StartFailed from error
        log.exception("a resource failed")
        stop.failed = True


async def _drain_if_cancelled(serving: Callable[[], Awaitable[None]], stop: Stop) -> None:
    """Turn a cancellation into a graceful stop.

    A resource may hold a task group. If one of its tasks fails, that cancels everything inside
    the resource's block, which includes the server and every request.
    """

    async def shielded() -> None:
        with cancel_once(anyio.CancelScope(shield=True)):  # noqa: SCOPE1 (the watchdog bounds it)
            await serving()
        stopped.set()

    stopped = anyio.Event()
    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(shielded)
            try:
                await stopped.wait()
            except anyio.get_cancelled_exc_class():
                stop.fail()
                raise


async def _drain(runtime: Runtime[KitSettings], server: Server) -> None:
    """Each wait ends early at a second signal."""
    settings, drain, stop = runtime.settings, runtime.drain, runtime.stop

    async def work_in_flight() -> None:
        await server.wait_closed()
        await runtime.wait_idle()

    # Load balancers take a while to notice, and send requests until they do.
    drain.draining = True
    log.info("shutdown: failing readiness", in_flight=drain.in_flight)
    await stop.allow(settings.drain_delay)

    began = anyio.current_time()
    await stop.allow(settings.drain_timeout / 4, server.accept_the_queue)
    server.close_listener()
    drain.wind_down()  # WebSockets are closed, each once it has handled its current message.
    log.info("shutdown: draining", in_flight=drain.in_flight)
    await stop.allow(began + settings.drain_timeout - anyio.current_time(), work_in_flight)

    # Each request is cancelled in a scope of its own, so that it can still tell its client why.
    log.info("shutdown: cancelling", in_flight=drain.in_flight)
    runtime.cleanup_deadline = anyio.current_time() + settings.cleanup_timeout
    drain.cancel()
    server.connections.tighten(keep_alive=0, send_timeout=settings.cleanup_timeout / 2)


async def _within_lifespan(app: ASGIApp, run: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
    """Await `run(state)` between the app's start-up and its shutdown, all in this task.

    hypercorn would run the lifespan in another task, and go on answering 200 if that crashed.
    """
    state: dict[str, Any] = {}
    kinds = iter(["lifespan.startup", "lifespan.shutdown"])

    async def receive() -> Message:
        if (kind := next(kinds)) == "lifespan.shutdown":  # An app asks for it once it has started.
            await run(state)
        return {"type": kind}

    async def send(message: Message) -> None:
        """Nothing to do: an app that reports a failure also raises it."""

    await app({"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}, receive, send)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
