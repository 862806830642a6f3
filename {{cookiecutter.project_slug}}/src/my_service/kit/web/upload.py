"""Read a request's body within its limit, and learn when the client leaves."""

from collections.abc import Callable

import anyio
from starlette.types import Receive

from ..problems import Problem


class Upload:
    def __init__(self, receive: Receive, max_bytes: int) -> None:
        self.complete = False
        self.too_large = False
        self._receive, self.max_bytes = receive, max_bytes
        self._pieces: list[bytes] | None = []
        self._settled, self._ended = anyio.Event(), anyio.Event()

    async def listen(self, on_disconnect: Callable[[], object]) -> None:
        """Be the only reader of the server's `receive`, from the request's start to its end.

        The server tells nobody else of a disconnect, and hypercorn's last `send` blocks for as
        long as any of the body is unread.
        """
        size = 0
        while (message := await self._receive())["type"] == "http.request":
            if self._pieces is not None:
                self._pieces.append(message.get("body", b""))
                size += len(self._pieces[-1])
                if size > self.max_bytes:
                    self.too_large = True
                    self.discard()
            if not message.get("more_body"):
                self.complete = True
                self._end()
        on_disconnect()
        self._end()

    async def take(self) -> bytes | None:
        """Wait for the whole body, and give it up. None if it is too large or will never come."""
        if not self._settled.is_set():
            await self._settled.wait()
        pieces, self._pieces = self._pieces, None
        return b"".join(pieces) if self.complete and pieces is not None else None

    def discard(self) -> None:
        """Keep none of the body. The listener still reads what is left of it."""
        self._pieces = None
        self._settled.set()

    async def wait_for_end(self) -> None:
        await self._ended.wait()

    def _end(self) -> None:
        self._settled.set()
        self._ended.set()


def too_large(max_bytes: int) -> Problem:
    return Problem(413, "body_too_large", f"the request body is over {max_bytes} bytes")
