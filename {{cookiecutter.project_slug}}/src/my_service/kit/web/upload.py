"""Pass a request's body on as the app reads it, within its limit, and learn of a disconnect."""

import math
from collections import deque
from collections.abc import Callable

import anyio
from starlette.types import Message, Receive

from ..problems import Problem

# A disconnect can be seen only after the bytes that came before it. So a body of an ordinary size
# is read whole while the app is busy elsewhere. Once the app is reading, it sets the pace.
_AHEAD_OF_A_BUSY_APP = 8 * 1024 * 1024
_AHEAD_OF_A_READER = 256 * 1024

BODY_HAS_COME = "body.has_come"
"""An ASGI extension of our own server: the whole body is waiting in `receive`, and the server
will not block if it stays unread."""


class Upload:
    def __init__(self, receive: Receive) -> None:
        self.max_bytes: float = math.inf
        self.complete = False
        self.refusal: Exception | None = None
        self.watch: Callable[[bytes, int, int], object] | None = None
        """Given each piece, the size so far, and how much is unread. It raises to refuse them."""
        self.is_open = self.is_being_read = False
        self._receive = receive
        self._pieces: deque[bytes] | None = deque()
        self._held, self._size, self._paced = 0, 0, True
        self._changed: anyio.Event | None = None

    def open(self) -> None:
        """Let the listener start. That is also what sends a waiting client its 100 Continue."""
        self.is_open = True
        self._announce_change()

    async def listen(self, on_disconnect: Callable[[], object]) -> None:
        """Be the only reader of the server's `receive`, until the request's end.

        Most servers tell nobody else of a disconnect, and hypercorn's last `send` blocks for as
        long as any of the body is unread.
        """
        while not self.is_open:
            await self._wait_for_change()
        while self._keep(await self._receive()):
            while self._is_far_ahead():
                await self._wait_for_change()
        on_disconnect()
        if not self.complete:
            self.discard()

    async def read_what_has_come(self) -> None:
        """In place of `listen`, and of its task, if the scope has `BODY_HAS_COME`."""
        while self._keep(message := await self._receive()) and message.get("more_body"):
            pass

    def _keep(self, message: Message) -> bool:
        """False for a disconnect."""
        if message["type"] != "http.request":
            return False
        if self._pieces is not None and (piece := message.get("body")):
            self._pieces.append(piece)
            self._held, self._size = self._held + len(piece), self._size + len(piece)
            self._check(piece, self._size)
        self.complete = self.complete or not message.get("more_body")
        self._announce_change()
        return True

    def _check(self, piece: bytes, size: int) -> None:
        try:
            if size > self.max_bytes:
                raise too_large(self.max_bytes)
            if self.watch is not None:
                self.watch(piece, size, self._held)
        except Exception as error:
            self.refusal = error.with_traceback(None)
            self.discard()

    def _is_far_ahead(self) -> bool:
        allowed = _AHEAD_OF_A_READER if self.is_being_read else _AHEAD_OF_A_BUSY_APP
        return self._paced and not self.complete and self._held > allowed

    def hurry(self) -> None:
        """The client has gone. Read the little that is left, to get to the disconnect."""
        self._paced = False
        self.open()

    async def take(self) -> bytes | None:
        """Wait for the next piece. None if the body is refused, or will never be whole."""
        self.is_being_read = True
        self.open()
        while self._pieces is not None and not (self._pieces or self.complete):
            await self._wait_for_change()
        if self._pieces is None:
            return None
        piece = self._pieces.popleft() if self._pieces else b""
        self._held -= len(piece)
        self._announce_change()
        return piece

    @property
    def has_more(self) -> bool:
        return bool(self._pieces) or not self.complete

    def discard(self) -> None:
        """Keep none of the body. The listener still reads what is left of it."""
        self._pieces, self._held = None, 0
        self._announce_change()

    async def wait_for_end(self, gone: Callable[[], bool]) -> None:
        while not (self.complete or gone()):
            await self._wait_for_change()

    # The same as `streams.Change`, which apps that copy only `protect` do not have.
    async def _wait_for_change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _announce_change(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def too_large(max_bytes: float) -> Problem:
    return Problem(413, "body_too_large", f"the request body is over {max_bytes} bytes")
