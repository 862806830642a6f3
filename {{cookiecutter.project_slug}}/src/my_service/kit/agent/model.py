"""One streamed call to an OpenAI-compatible model server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ..concurrency.streams import Emit
from ..events import Event
from ..upstream.client import Upstream
from ..upstream.errors import UpstreamError
from ..upstream.reply import Reply
from .contract import Step, Turn
from .deltas import Assembler, ModelFailed
from .framing import EventDecoder, EventTooLarge

# Ask for no compression. A proxy that compresses holds tokens back until it has enough of them.
_HEADERS = {"accept": "text/event-stream", "accept-encoding": "identity"}
# While tokens trickle in, they are read and sent on a few at a time. A wake-up and a write for
# each one would cost more than all the rest of the request.
_HOLD = 0.024
_TRICKLE = 8192


@dataclass(frozen=True)
class Model:
    upstream: Upstream
    name: str
    tool_schemas: Callable[[], list[dict[str, Any]]]

    async def __call__(self, turn: Turn, emit: Emit[Event]) -> Step:
        """Emit the text as it comes. It is retried only until its first progress."""
        body = {
            **turn.options,
            "model": self.name,
            "messages": turn.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if tools := self.tool_schemas():
            body["tools"] = tools
        read = partial(read_stream, emit=emit)
        assembler = await self.upstream.call(
            "POST", "/chat/completions", read, json=body, headers=_HEADERS, repeatable=True
        )
        return assembler.finish({m["tool_call_id"] for m in turn.messages if "tool_call_id" in m})


async def read_stream(reply: Reply, emit: Emit[Event]) -> Assembler:
    decoder, assembler = EventDecoder(reply.max_bytes), Assembler()
    first = b""
    while chunk := await reply.receive():
        first = first or chunk[:4096]
        size_before = assembler.size
        events: list[Event] = []
        failure = None
        try:
            done = _take(chunk, decoder, assembler, events)
        except ModelFailed as error:
            failure = reply.error("reported an error", str(error))
        except EventTooLarge:
            failure = reply.error(f"sent an event of more than {reply.max_bytes} bytes")
        # The error's text is left out, because it quotes the chunk, which may hold private text.
        except ValueError:
            failure = reply.error("sent a malformed chunk")
        if assembler.size > size_before:  # Comments and empty deltas are not progress.
            reply.progress()
        for event in events:
            await emit(event)
        if assembler.size > reply.max_bytes:
            failure = reply.error(f"sent an answer of more than {reply.max_bytes} characters")
        if failure is not None:
            raise failure
        if done:
            # The connection can be reused only if it is read to its end.
            with anyio.move_on_after(0.05), suppress(UpstreamError):
                await reply.read()
            return assembler
        if events and len(chunk) < _TRICKLE:
            reply.hold(_HOLD)
    if assembler.finish_reason is None:
        # Some servers answer 200 with a plain JSON error.
        reason = first.decode(errors="replace") if first.startswith(b'{"error"') else ""
        raise reply.error("ended its stream before the answer was finished", reason, transient=True)
    return assembler


def _take(chunk: bytes, decoder: EventDecoder, assembler: Assembler, events: list[Event]) -> bool:
    for data in decoder.feed(chunk):
        if data.startswith(b"[DONE]"):
            return True
        if data:
            assembler.feed(data, events)
    return False
