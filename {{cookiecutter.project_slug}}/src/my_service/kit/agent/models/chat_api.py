"""One streamed call to a server that speaks OpenAI's Chat Completions."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from ...concurrency import memory
from ...events import Event
from ...upstream.client import Upstream
from ...upstream.errors import UpstreamError
from ...upstream.reply import Reply
from ..contract import STATE, Message
from ..deltas import Assembler, ModelFailed
from ..framing import EventDecoder, EventTooLarge
from .api import COPIES_OF_AN_ANSWER, Answer, Question, state_for, with_options
from .calls import Malformed
from .failures import is_lasting
from .opaque import with_attachments, with_stand_ins

# Ask for no compression. A proxy that compresses holds tokens back until it has enough of them.
_HEADERS = {"accept": "text/event-stream", "accept-encoding": "identity"}
# While tokens trickle in, they are read and sent on a few at a time. A wake-up and a write for
# each one would cost more than all the rest of the request.
_HOLD = 0.024
_TRICKLE = 8192


@dataclass(frozen=True)
class ChatApi:
    upstream: Upstream
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    provider: str = "openai"

    async def ask(self, question: Question) -> Answer:
        messages = [self._with_its_state(each) for each in question.messages]
        try:
            return await self._ask(question, messages)
        except UpstreamError as error:
            if error.status != 400 or (filled := with_stand_ins(messages, error.words)) == messages:
                raise
        return await self._ask(question, filled)

    async def _ask(self, question: Question, messages: list[Message]) -> Answer:
        body = {
            **question.options,
            "model": self.name,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if question.tools:
            body["tools"] = question.tools
        reply = await self.upstream.call(
            "POST",
            "/chat/completions",
            partial(_read, question),
            json=with_options(body, self.options),
            headers=_HEADERS,
            repeatable=True,
        )
        cached = reply.count("prompt_tokens_details", "cached_tokens")
        return Answer(
            reply.finish(question.taken_ids(), self.name),
            cached or reply.count("prompt_cache_hit_tokens"),
            reply.count("completion_tokens_details", "reasoning_tokens"),
        )

    def _with_its_state(self, message: Message) -> Message:
        if STATE not in message:
            return message
        state = state_for(self.name, message)
        plain = {name: value for name, value in message.items() if name != STATE}
        if "tool_calls" in plain and isinstance(on_calls := state.get("calls"), dict):
            calls = plain["tool_calls"]
            plain["tool_calls"] = [with_attachments(c, on_calls.get(c["id"])) for c in calls]
        return with_attachments(plain, state.get("message"))


async def _read(question: Question, reply: Reply) -> Assembler:
    assembler = Assembler([tool["function"]["name"] for tool in question.tools])
    chunk = await reply.receive()
    if chunk.lstrip()[:1] in (b"{", b"["):  # An error, or a whole answer, in place of a stream.
        await _take(question, reply, assembler, [chunk + await reply.read()])
    elif await _read_events(question, reply, assembler, chunk):
        # The connection can be reused only if it is read to its end.
        with anyio.move_on_after(0.05), suppress(UpstreamError):
            await reply.read()
        if assembler.size:
            return assembler
    if assembler.finish_reason is None:
        raise reply.error("ended its stream before the answer was finished", transient=True)
    return assembler


async def _read_events(
    question: Question, reply: Reply, assembler: Assembler, chunk: bytes
) -> bool:
    """Returns whether the stream ended with `[DONE]`."""
    decoder, purpose, largest = EventDecoder(reply.max_bytes), object(), 0
    while chunk:
        try:
            events = decoder.feed(chunk)
        except EventTooLarge:
            raise reply.error(f"sent an event of more than {reply.max_bytes} bytes") from None
        size_before = assembler.size
        largest = max(largest, size_before + decoder.pending)
        await memory.wait_to_hold(COPIES_OF_AN_ANSWER * largest, purpose)
        if await _take(question, reply, assembler, events):
            return True
        if assembler.size > size_before and len(chunk) < _TRICKLE:
            reply.hold(_HOLD)
        chunk = await reply.receive()
    return False


async def _take(
    question: Question, reply: Reply, assembler: Assembler, chunks: list[bytes]
) -> bool:
    events: list[Event] = []
    size_before, done, failure = assembler.size, False, None
    try:
        for data in chunks:
            if done := data.startswith(b"[DONE]"):
                break
            if data:
                assembler.feed(data, events)
    except (ModelFailed, Malformed) as error:
        failure = error
    if assembler.size > size_before:  # Comments and empty deltas are not progress.
        is_shown = any(map(question.is_shown, events))
        reply.progress(may_still_retry=not is_shown)
        question.on_progress(is_shown)
    for event in events:
        await question.emit(event)
    if isinstance(failure, ModelFailed):
        words = str(failure).partition("failed_generation")[0]  # Groq quotes the model's text.
        raise reply.error("reported an error", words, transient=not is_lasting(words))
    if failure is not None:
        raise reply.error("sent a malformed chunk", str(failure), transient=True)
    if assembler.size > reply.max_bytes:
        raise reply.error(f"sent an answer of more than {reply.max_bytes} characters")
    return done
