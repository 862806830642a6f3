"""A server-sent event response that owns its producer.

`StreamingResponse` never closes its generator, and FastAPI's own SSE ends a failed stream as
if it had succeeded. This one ends with exactly one `done` or `error` event.
"""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..concurrency.deadlines import paused_call_timeouts
from ..concurrency.streams import Emit, Producer, open_stream
from ..events import Event
from ..problems import ProblemBody
from .exchange import Exchange, exchange_of

_BUFFER = 256


class StreamFailed(Exception):
    """Carries an error past FastAPI's handlers, which cannot answer once the status has gone."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class EventStream(Response):
    """A response that sends what `produce(emit)` emits, then `done` with whatever it returns.

    If the producer raises, the last event is `error`. The status waits for the first event or
    heartbeat, so an earlier failure gets a real status, from your exception handlers as usual.

    `emit` waits while the client is behind, and the clocks of enclosing `call_timeout`s stop
    meanwhile. A client that leaves cancels the producer, whatever the request's method, so put
    any write inside it in `run_to_end`.

    It needs `protect`. Override the `encode` methods for another wire format.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        produce: Producer[Event],
        *,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code, self.background = status_code, None
        self.init_headers(
            {"cache-control": "no-store", "x-accel-buffering": "no", **(headers or {})}
        )
        self._produce = produce
        self._started = False
        self._last_write = time.monotonic()

    def encode(self, event: Event) -> bytes:
        if not event.name.isprintable():
            raise ValueError("an event's name must be one line of text")
        data = to_json(event.data, inf_nan_mode="null")
        return b"event: %b\ndata: %b\n\n" % (event.name.encode(), data)

    def encode_done(self, result: Any) -> bytes:
        return self.encode(Event("done", {} if result is None else result))

    def encode_error(self, problem: ProblemBody) -> bytes:
        return self.encode(Event("error", problem))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        try:
            with exchange.departure.around_producer() as producer:
                result = await self._relay(exchange, send)
            if not producer.cancelled_caught:
                await self._write(exchange, send, self.encode_done(result), more=False)
        except Exception as error:
            if self._started:
                raise StreamFailed(error) from error
            raise
        if producer.cancelled_caught:  # End the reply here, so that what follows it still runs.
            await exchange.fail(exchange.departure.as_problem(), send)
        if self.background is not None:
            await self.background()

    async def _relay(self, exchange: Exchange, send: Send) -> object:
        produce = partial(self._produce_with_heartbeats, exchange.heartbeat)
        # The buffer is full only when the client is slow. Stop the upstream's clock meanwhile, or
        # the upstream would be blamed with a timeout.
        async with open_stream(produce, buffer=_BUFFER, while_full=paused_call_timeouts) as events:
            while batch := await events.take_all():
                pieces = [self.encode(each) if each else b": heartbeat\n\n" for each in batch]
                if data := b"".join(pieces):
                    await self._write(exchange, send, data)
        return events.result

    async def _produce_with_heartbeats(self, interval: float, emit: Emit[Event | None]) -> object:
        async def beat() -> None:
            while True:
                quiet_since = self._last_write
                await anyio.sleep(max(0, quiet_since + interval - time.monotonic()))
                if self._last_write == quiet_since:
                    self._last_write = time.monotonic()
                    await emit(None)

        async with anyio.create_task_group() as group:
            group.start_soon(beat)
            # The heartbeat's cancellation leaves a reference cycle that holds `self`. Drop the
            # producer, or the request's whole body would wait for the garbage collector with it.
            produce = self._produce
            del self._produce
            result = await produce(emit)
            group.cancel_scope.cancel()
        return result

    async def _write(
        self, exchange: Exchange, send: Send, data: bytes, *, more: bool = True
    ) -> None:
        self._last_write = time.monotonic()
        if not self._started:
            # Take any cancellation now. If `send` raised it, the stream would count as started
            # although no status had gone out.
            await checkpoint_if_cancelled()
            self._started = True
            exchange.begin_events(self.encode_error)
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": data, "more_body": more})
