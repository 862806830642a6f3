"""A server-sent event response that owns its producer.

FastAPI's own ends a failed stream as if it had succeeded. This one ends with exactly one `done` or
`error` event.
"""

import time
from collections.abc import Mapping
from typing import Any

import anyio
from pydantic_core import to_json

from ..concurrency.grace import cancel_once
from ..concurrency.streams import Emit, Producer
from ..events import Event
from ..problems import ProblemBody
from .exchange import Exchange
from .produced import ProducedResponse


class EventStream(ProducedResponse[Event | None]):
    """A response that sends what `produce(emit)` emits, then `done` with whatever it returns.

    If the producer raises, the last event is `error`. The status waits for the first event or
    heartbeat, so an earlier failure gets a real status, from your exception handlers as usual.

    `emit` waits while the client is behind, and the clocks of enclosing `call_timeout`s stop
    meanwhile. A client that leaves cancels the producer, whatever the request's method, so put
    any write inside it in `run_to_end`.

    It needs `protect`. Override the `encode` methods for another wire format.
    """

    media_type = "text/event-stream"
    buffer = 256

    def __init__(
        self,
        produce: Producer[Event],
        *,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status_code, {"cache-control": "no-store", **(headers or {})})
        self._produce = produce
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

    def _on_start(self, exchange: Exchange) -> None:
        exchange.begin_events(self.encode_error)

    def _join(self, items: list[Event | None]) -> bytes:
        data = b"".join([self.encode(each) if each else b": heartbeat\n\n" for each in items])
        if data:
            self._last_write = time.monotonic()
        return data

    def _ending(self, result: object) -> bytes:
        return self.encode_done(result)

    async def _run_producer(self, exchange: Exchange, emit: Emit[Event | None]) -> object:
        async def beat() -> None:
            while not ended.is_set():
                quiet_since = self._last_write
                with anyio.move_on_after(quiet_since + exchange.heartbeat - time.monotonic()):
                    await ended.wait()
                if self._last_write == quiet_since and not ended.is_set():
                    self._last_write = time.monotonic()
                    await emit(None)

        # Cancelling the heartbeat leaves a reference cycle that holds the whole request. So it is
        # asked to end, and in case of a failure `self` drops the producer, which has the body.
        ended, produce = anyio.Event(), self._produce
        del self._produce
        async with anyio.create_task_group() as group:
            group.start_soon(beat)
            with cancel_once():
                result = await produce(emit)
            ended.set()
        return result
