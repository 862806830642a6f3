"""Inflate a compressed body a little at a time: a megabyte on the wire can hold a gigabyte."""

import zlib
from collections.abc import Awaitable, Callable
from functools import partial

import httpx
from anyio.lowlevel import checkpoint

from .attempt import Attempt

Receive = Callable[[], Awaitable[bytes]]

ACCEPT_ENCODING = "gzip, deflate"
_GZIP_OR_ZLIB, _RAW = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_MAX_LAYERS = 3
_OUTPUT_STEP = 65536
# zlib copies the unused input at the end of each member, and a body can hold thousands.
_INPUT_STEP = 16384


def inflated(receive: Receive, headers: httpx.Headers, attempt: Attempt) -> Receive:
    """Like `receive`, with the reply's Content-Encoding undone."""
    named = [value for name, value in headers.raw if name.lower() == b"content-encoding"]
    codings = b",".join(named).lower().replace(b",", b" ").split()
    if len(codings) > _MAX_LAYERS:
        raise attempt.error(f"sent a reply that is compressed more than {_MAX_LAYERS} times")
    for coding in reversed(codings):
        if coding in (b"gzip", b"x-gzip", b"deflate"):
            receive = _Inflater(receive, attempt, may_be_raw=coding == b"deflate").receive
        elif coding in (b"br", b"zstd"):
            receive = partial(_refuse, receive, attempt, coding.decode())
    return receive


async def _refuse(receive: Receive, attempt: Attempt, coding: str) -> bytes:
    if await receive():  # A reply to HEAD, or a 304, has the header and no body.
        raise attempt.error(f"sent a reply in {coding}, not in gzip or deflate")
    return b""


class _Inflater:
    def __init__(self, source: Receive, attempt: Attempt, *, may_be_raw: bool) -> None:
        self._source, self._attempt, self._may_be_raw = source, attempt, may_be_raw
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = memoryview(b"")
        self._began = False
        self._steps = 0

    async def receive(self) -> bytes:
        while True:
            self._steps += 1
            if self._steps % 16 == 0:  # Inflating never waits, so no timeout could interrupt it.
                await checkpoint()
            if data := self._step():
                return data
            if not self._input and not await self._refill():
                return b""

    def _step(self) -> bytes:
        if self._member.eof:
            start = bytes(self._input[:_INPUT_STEP])
            padding = len(start) - len(start.lstrip(b"\0\r\n"))
            self._input = self._input[padding:]
            if padding or not self._input:
                return b""
            self._member = zlib.decompressobj(_GZIP_OR_ZLIB)  # gzip files can be joined.
        given, member = self._input[:_INPUT_STEP], self._member
        try:
            data = member.decompress(given, _OUTPUT_STEP)
        except zlib.error as error:
            raise self._attempt.error("sent a damaged reply", str(error)) from None
        left_over = member.unused_data if member.eof else member.unconsumed_tail
        self._input = self._input[len(given) - len(left_over) :]
        return data

    async def _refill(self) -> bool:
        data = await self._source()
        if not data and self._began and not self._member.eof:
            raise self._attempt.error("sent a damaged reply", "the compressed body is cut short")
        # Some servers' "deflate" lacks zlib's header, whose first byte ends in 8, or gzip's.
        if data and not self._began and self._may_be_raw and data[0] & 0xF not in (0x8, 0xF):
            self._member = zlib.decompressobj(_RAW)
        self._input, self._began = memoryview(data), self._began or bool(data)
        return bool(data)
