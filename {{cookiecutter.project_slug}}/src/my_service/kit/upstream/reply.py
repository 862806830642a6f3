"""Read an upstream's body within a size limit. httpx's own readers have none."""

from contextlib import suppress
from json import detect_encoding
from typing import Any

import anyio
import httpx
from pydantic_core import from_json

from ..concurrency import memory
from ..concurrency.deadlines import Deadline
from .attempt import Attempt
from .errors import UpstreamError
from .inflate import Receive, inflated
from .retries import is_transient, parse_retry_after

# A reply is read, decoded and parsed, and is often written again for our own client.
_COPIES, _BYTES_PER_VALUE = 5, 60


class Reply:
    """An upstream's response, valid until the function that it was passed to returns."""

    def __init__(
        self, attempt: Attempt, response: httpx.Response, idle: Deadline | None = None
    ) -> None:
        self.status, self.headers = response.status_code, response.headers
        self.max_bytes = attempt.max_bytes
        self._attempt, self._idle = attempt, idle
        self._progressed = False
        if response.is_stream_consumed and attempt.ended:  # An event hook has read it.
            self._receive = once(response.content)
        else:
            self._receive = inflated(attempt.receive, self.headers, attempt)

    def error(self, what: str, reason: str = "", *, transient: bool = False) -> UpstreamError:
        return self._attempt.error(what, reason, transient=transient and not self._progressed)

    def progress(self, *, may_still_retry: bool = False) -> None:
        """Say that something useful arrived: restart the idle timeout, and rule out a retry."""
        self._progressed = self._progressed or not may_still_retry
        if self._idle is not None:
            self._idle.restart()

    def hold(self, seconds: float) -> None:
        """Leave the socket unread for up to this long, so that small pieces come out together."""
        self._attempt.hold(seconds)

    async def receive(self) -> bytes:
        """The next piece of the body; empty at its end."""
        try:
            return await self._receive()
        except UpstreamError as error:
            error.transient = error.transient and not self._progressed
            raise

    async def read(self) -> bytes:
        body = bytearray()
        while chunk := await self.receive():
            body += chunk
            self._attempt.check_size(len(body))
            await self._count(len(body) * _COPIES)
        return bytes(body)

    async def _count(self, cost: int) -> None:
        """The reply to a write is never refused: that would lose the only word of what it did."""
        if cost >= memory.SMALL:
            await memory.wait_to_hold(cost, is_a_write=self._attempt.request.method != "GET")

    async def json(self) -> Any:
        body = await self.read()
        if self.status == 204:
            return None
        if len(body) > 1000:
            objects = sum(map(body.count, b"[{,"))
            await self._count(len(body) * _COPIES + objects * _BYTES_PER_VALUE)
        try:
            return from_json(body.decode(detect_encoding(body)), allow_inf_nan=False)
        except ValueError as error:
            raise self.error("sent a reply that is not JSON", str(error)) from None

    async def refusal(self) -> UpstreamError:
        """The error for a status outside 2xx."""
        words = b""
        # The body only adds detail to the log, so do not wait long for it, or fail over it.
        with anyio.move_on_after(0.1), suppress(UpstreamError):
            while len(words) < 4096 and (chunk := await self.receive()):
                words += chunk
        error = UpstreamError(
            self._attempt.name,
            f"answered {self.status}",
            reason=self._attempt.scrub(words.decode(errors="replace")),
            status=self.status,
            transient=is_transient(self.status, self.headers, words),
            retry_after=parse_retry_after(self.headers),
        )
        error.words = words.decode(errors="replace")
        return error


def once(content: bytes) -> Receive:
    pieces = iter([content])

    async def receive() -> bytes:
        return next(pieces, b"")

    return receive
