"""Streamed bodies: httpx's own, but they close their generators, and collect within a limit."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import httpx

from .attempt import Attempt
from .inflate import inflated

T = TypeVar("T")

ATTEMPT = "attempt"
"""The extension that holds a streamed response's attempt."""


@dataclass
class GeneratedBody(httpx.AsyncByteStream):
    """If a call stops half-way, httpx leaves the generator of its body open, with all it holds."""

    stream: httpx.AsyncByteStream
    generator: AsyncGenerator[bytes]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async with aclosing(self.generator), _closing(aiter(self.stream)) as pieces:
            async for piece in pieces:
                yield piece


class StreamedResponse(httpx.Response):
    _collecting, _collected = "", 0

    async def aread(self) -> bytes:
        self._collecting = "reply"
        return await super().aread()

    async def aiter_lines(self) -> AsyncIterator[str]:
        self._collecting = "line"
        async with _closing(super().aiter_lines()) as lines:
            async for line in lines:
                self._collected = 0
                yield line

    async def aiter_raw(self, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        async with _closing(super().aiter_raw(chunk_size)) as pieces:
            try:
                async for piece in pieces:
                    yield piece
            except GeneratorExit:  # The rest can never be read, so let the upstream go now.
                await self.aclose()
                raise

    async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        """httpx inflates all that has arrived in one go, and 64 kB of gzip can hold 64 MB."""
        if self.is_stream_consumed or self.is_closed:
            async for piece in super().aiter_bytes(chunk_size):
                yield piece
            return
        attempt: Attempt = self.extensions[ATTEMPT]
        held = bytearray()
        async with _closing(self.aiter_raw()) as raw:
            receive = inflated(partial(anext, raw, b""), self.headers, attempt)

            async def next_piece() -> bytes:
                if self._collecting:
                    attempt.check_size(self._collected, self._collecting)
                return await receive()

            while piece := await attempt.timed(next_piece):
                self._collected += len(piece)
                if chunk_size is None:
                    yield piece
                    continue
                held += piece
                while len(held) >= chunk_size:
                    yield bytes(held[:chunk_size])
                    del held[:chunk_size]
        if held:
            yield bytes(held)


def _closing(generator: AsyncIterator[T]) -> AbstractAsyncContextManager[AsyncIterator[T]]:
    return aclosing(cast(AsyncGenerator[T], generator))
