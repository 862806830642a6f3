"""What the app's lifespan opens first and closes last, on any server and in tests."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

import anyio
from fastapi import FastAPI
from pydantic import SecretStr

from ..concurrency.background import in_background
from ..concurrency.drain import Drain
from ..concurrency.grace import grace_of
from ..concurrency.periodic import every
from ..concurrency.signals import Stop
from ..telemetry import logs, metrics, routes
from ..telemetry.observers import CallObserver, request_ended
from ..upstream.client import Options, Policy, Upstream, open_upstream
from ..web.rules import Visit
from ..web.state import STATE_KEY
from .admission import Admission
from .environment import load_settings, read_environment
from .process import observing
from .settings import KitSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
Settings = TypeVar("Settings", bound=KitSettings, covariant=True)


class Runtime(Generic[Settings]):
    """The running service: its settings, and the owner of everything that it opens.

    Call its methods from the lifespan, before the `yield`. What they open is closed in reverse
    order at shutdown, after the requests in flight have ended.
    """

    def __init__(self, settings: Settings, stop: Stop) -> None:
        self.settings, self.stop = settings, stop
        self.drain = Drain(settings.max_requests)
        self.admission = Admission(settings)
        self.policy = Policy(
            timeout=settings.call_timeout,
            attempts=settings.max_attempts,
            max_connections=settings.max_connections,
            max_bytes=settings.max_body_bytes,
            observer=CallObserver(),
        )
        """The settings' limits for an upstream, with logs, metrics and traces."""
        self.state: dict[str, Any] = {STATE_KEY: {}}
        """For the lifespan to yield."""
        self.cleanup_deadline = math.inf
        """Set by `serve`, so that cancelling requests and closing resources share one limit."""
        self._stack = AsyncExitStack()
        self._waits: list[Callable[[], Awaitable[object]]] = [self.drain.wait_idle]
        self._listeners: list[Callable[[dict[str, Any]], object]] = []

    async def enter(self, resource: AbstractAsyncContextManager[T]) -> T:
        """Open anything that works with `async with`, such as a database pool, until shutdown."""
        return await self._stack.enter_async_context(resource)

    async def open_upstream(
        self,
        name: str,
        url: str,
        *,
        key: SecretStr | None = None,
        timeout: float | None = None,
        policy: Policy | None = None,
        **options: Unpack[Options],
    ) -> Upstream:
        """An `httpx.AsyncClient` for one upstream, with connections of its own, until shutdown.

        `key` is sent as a bearer token. `timeout` is for each attempt in total, and defaults to
        APP_CALL_TIMEOUT. For other limits, give `policy=replace(runtime.policy, ...)`. The options
        are httpx's: `headers`, `auth`, `event_hooks`, `follow_redirects`, `verify` and `transport`.
        """
        policy = policy or self.policy
        if timeout is not None:
            policy = replace(policy, timeout=timeout)
        if key:
            bearer = {"Authorization": f"Bearer {key.get_secret_value()}"}
            options["headers"] = {**bearer, **(options.get("headers") or {})}
        upstream = await self.enter(open_upstream(name, url, policy, **options))
        await self.start(f"the connections to {name}", upstream.keep_tidy)
        return upstream

    async def start(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run `task()` in the background. It is cancelled before anything opened earlier closes.

        If it crashes or returns, that is logged, and `serve` drains and exits with status 1.
        Under another server, /healthz and /readyz fail.
        """
        await self.enter(in_background(partial(self.stop.supervise, name, task)))

    async def every(
        self, seconds: float, fn: Callable[[], object], *, timeout: float | None = None
    ) -> None:
        """Start the kit's `every` in the background. Shutdown drains a round as it does a request.

        `timeout` is for one round, and defaults to APP_REQUEST_BUDGET. Each replica runs its own.
        """
        timeout = self.settings.request_budget if timeout is None else timeout
        rounds = partial(every, seconds, fn, timeout=timeout, drain=self.drain)
        await self.start("a periodic job", rounds)

    def provide(self, thing: T) -> T:
        """Let routes get this object with `provided(request, ItsClass)`. Returns it."""
        self.state[STATE_KEY][type(thing)] = thing
        return thing

    def on_request_end(self, listener: Callable[[dict[str, Any]], object]) -> None:
        """Call `listener` with the fields of each request's log line. It must not block."""
        self._listeners.append(listener)

    def on_drain(self, wait: Callable[[], Awaitable[object]]) -> None:
        """Have shutdown await this too, after the requests and within APP_DRAIN_TIMEOUT."""
        self._waits.append(wait)

    async def wait_idle(self) -> None:
        for wait in self._waits:
            await wait()

    async def _finish_draining(self) -> None:
        """`serve` has done this already. Other servers do not wait for the `on_drain` work."""
        if not self.drain.draining:
            self.drain.draining = True
            with anyio.move_on_after(self.settings.drain_timeout):
                await self.wait_idle()

    def request_ended(self, visit: Visit) -> None:
        fields = request_ended(visit)
        for listener in self._listeners:
            listener({**fields, "request_id": visit.request_id})


served: ContextVar[Runtime[Any] | None] = ContextVar("served", default=None)
"""Set by `serve`, which must read the settings before there is an event loop."""
open_runtimes: dict[FastAPI, Runtime[Any]] = {}


@asynccontextmanager
async def open_runtime(app: FastAPI, kind: type[Settings]) -> AsyncIterator[Runtime[Settings]]:
    """Read the settings, and start logs, metrics and traces. Raises `SettingsError`."""
    async with AsyncExitStack() as outer:
        runtime = served.get()
        if runtime is None:
            settings = await anyio.to_thread.run_sync(
                lambda: load_settings(kind, read_environment())
            )
            outer.enter_context(logs.sink.running(gather_for=0))
            outer.enter_context(observing(app.title, settings))
            runtime = Runtime(settings, Stop(waits=0, cleanup=0))
        outer.enter_context(grace_of(runtime.settings.cancel_grace))
        runtime.provide(runtime)
        runtime.provide(routes.Health(runtime.drain, runtime.stop))
        metrics.in_flight.set_function(lambda: runtime.drain.in_flight)
        metrics.held_bytes.set_function(lambda: runtime.admission.memory.used)
        open_runtimes[app] = runtime
        outer.callback(open_runtimes.pop, app, None)
        async with _closing_in_time(runtime):
            yield runtime
            await runtime._finish_draining()


@asynccontextmanager
async def _closing_in_time(runtime: Runtime[KitSettings]) -> AsyncIterator[None]:
    """However the block ends, close the resources: shielded, and within APP_CLEANUP_TIMEOUT."""
    failure: BaseException | None = None
    # Resources may open scopes of their own, and scopes must nest. So the one that will shield
    # their closing is opened first, and becomes a shield only when the time comes.
    with anyio.CancelScope() as closing:
        async with runtime._stack:
            try:
                yield
            except BaseException as error:
                failure = error
                if not runtime.stop.handles_signals:  # Another server would go on admitting work.
                    runtime.stop.fail()
                    runtime.drain.cancel()
                raise
            finally:
                closing.shield = True  # noqa: SCOPE1 (the next lines bound it)
                limit = anyio.current_time() + runtime.settings.cleanup_timeout
                closing.deadline = min(limit, runtime.cleanup_deadline)
    if closing.cancelled_caught:
        log.warning("closing the resources took longer than APP_CLEANUP_TIMEOUT")
    # If the block failed and we are still here, a scope has swallowed that: ours at its deadline,
    # or a resource's, which could not see past the shield that the cancellation came from outside.
    if failure is not None:
        raise failure
