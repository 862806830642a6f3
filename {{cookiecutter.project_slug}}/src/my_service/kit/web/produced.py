"""Responses that own their producer, and `BodyStream`, the one for plain bytes."""

from collections.abc import Mapping
from functools import partial
from typing import Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..concurrency.deadlines import paused_call_timeouts
from ..concurrency.grace import cancel_once, stop_if_cancelled
from ..concurrency.streams import Emit, Producer, open_stream
from .exchange import Exchange, exchange_of
from .handlers import StreamFailed

T = TypeVar("T")


class ProducedResponse(Response, Generic[T]):
    """A subclass says how to produce its items, and how to write them."""

    buffer = 1
    """How many items may wait for the client."""

    def __init__(self, status_code: int, headers: Mapping[str, str] | None) -> None:
        self.status_code, self.background = status_code, None
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})
        self._started = False

    async def _run_producer(self, exchange: Exchange, emit: Emit[T]) -> object:
        raise NotImplementedError

    def _join(self, items: list[T]) -> bytes:
        raise NotImplementedError

    def _ending(self, result: object) -> bytes:
        return b""

    def _on_start(self, exchange: Exchange) -> None:
        pass

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        try:
            with cancel_once(producer := exchange.departure.around_producer()):
                result = await self._relay(exchange, send)
            if not producer.cancelled_caught:
                await self._write(exchange, send, self._ending(result), more=False)
        except Exception as error:
            if self._started:
                raise StreamFailed(error) from error
            raise
        if producer.cancelled_caught:  # End the reply here, so that what follows it still runs.
            await exchange.fail(exchange.departure.as_problem(), send, has_begun=self._started)
        if self.background is not None:
            await self.background()

    async def _relay(self, exchange: Exchange, send: Send) -> object:
        # The buffer is full only when the client is slow. Stop the upstream's clock meanwhile, or
        # the upstream would be blamed with a timeout.
        produce, pause = partial(self._run_producer, exchange), paused_call_timeouts
        async with open_stream(produce, buffer=self.buffer, while_full=pause) as stream:
            while items := await stream.take_all():
                if data := self._join(items):
                    await self._write(exchange, send, data)
        return stream.result

    async def _write(
        self, exchange: Exchange, send: Send, data: bytes, *, more: bool = True
    ) -> None:
        if not self._started:
            # Take any cancellation now. If `send` raised it, the stream would count as started
            # although no status had gone out.
            await stop_if_cancelled()
            self._started = True
            self._on_start(exchange)
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": data, "more_body": more})


class BodyStream(ProducedResponse[bytes]):
    """A response that sends the bytes which `produce(emit)` emits.

    The status and the headers wait for the first bytes. Until then the producer may change them,
    and a failure gets a real status from your exception handlers. After that, a failure cuts the
    connection, so that the client cannot take the body for whole.

    `emit` waits while the client is behind, and the clocks of enclosing `call_timeout`s and of an
    upstream's `stream()` stop meanwhile. A client that leaves cancels the producer, whatever the
    request's method, so put any write inside it in `run_to_end`. It needs `protect`.
    """

    buffer = 4

    def __init__(
        self,
        produce: Producer[bytes],
        *,
        media_type: str = "application/octet-stream",
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.media_type, self._produce = media_type, produce
        super().__init__(status_code, headers)

    async def _run_producer(self, exchange: Exchange, emit: Emit[bytes]) -> object:
        return await self._produce(emit)

    def _join(self, items: list[bytes]) -> bytes:
        return b"".join(items)
