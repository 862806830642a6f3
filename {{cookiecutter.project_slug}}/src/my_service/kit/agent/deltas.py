"""Put a model's streamed chunks together, whichever dialect of OpenAI's format they are in."""

import os
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from ..events import Event
from .contract import Step, ToolCall, Usage, is_json

_MAX_CALLS = 1024
# Every finish reason that is not a failure, under OpenAI's name for it. Servers keep adding ways
# to say that they gave up, so a reason that is not listed here is an error.
_FINISH_REASONS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_call", "tool_use", "function_call"], "tool_calls"),
    **dict.fromkeys(["length", "max_tokens"], "length"),
    "content_filter": "content_filter",
}
_CUT_OFF = ("length", "content_filter")


class _Function(TypedDict, total=False):
    name: str | None
    arguments: str | None


class _CallDelta(TypedDict, total=False):
    index: int | None
    id: str | None
    function: _Function | None


class _Delta(TypedDict, total=False):
    content: str | None
    refusal: str | None
    reasoning: str | None  # Ollama, vLLM
    reasoning_content: str | None  # llama.cpp, DeepSeek
    tool_calls: Annotated[list[_CallDelta], Field(fail_fast=True)] | None


class _Choice(TypedDict, total=False):
    delta: _Delta | None
    finish_reason: str | None


class _Usage(TypedDict, total=False):
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None


class _Chunk(TypedDict, total=False):
    choices: Annotated[list[_Choice], Field(fail_fast=True)] | None
    usage: _Usage | None
    error: Any
    message: Any  # Some servers send an error object with no wrapper.


_parse = TypeAdapter(_Chunk).validator.validate_json


class ModelFailed(Exception):
    """The model server put an error object in its stream."""


@dataclass
class _Draft:
    id: str
    maybe_echo: bool
    """Whether it has the same name as the call before it, and no id of its own.

    Some servers resend a finished call's name. If no arguments follow, it is a duplicate and is
    dropped.
    """
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Assembler:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.size = 0
        """Characters of text, reasoning and tool calls so far. It grows only with progress."""
        self._text: list[str] = []
        self._usage = Usage()
        self._drafts: list[_Draft] = []
        self._latest: dict[int | None, _Draft] = {}

    def feed(self, data: bytes, events: list[Event]) -> None:
        """Take one chunk, and add its text to `events`. Raises `ValueError` if malformed."""
        chunk: _Chunk = _parse(data)
        if error := chunk.get("error") or ("choices" not in chunk and chunk.get("message")):
            raise ModelFailed(error)
        # Some servers send usage more than once. Each is the total so far, so the last one counts.
        if usage := chunk.get("usage"):
            read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
            self._usage = Usage(read, written, usage.get("total_tokens") or read + written)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := delta.get("reasoning_content") or delta.get("reasoning"):
                self.size += len(text)
                events.append(Event("reasoning", {"text": text}))
            if text := delta.get("content") or delta.get("refusal"):
                self.size += len(text)
                self._text.append(text)
                events.append(Event("token", {"text": text}))
            for call in delta.get("tool_calls") or ():
                self._add_to_call(call)
            if reason := choice.get("finish_reason"):
                if reason.lower() not in _FINISH_REASONS:
                    raise ModelFailed(f"finish reason {reason}")
                if self.finish_reason not in _CUT_OFF:  # A closing "stop" does not undo a cut.
                    self.finish_reason = _FINISH_REASONS[reason.lower()]

    def _add_to_call(self, delta: _CallDelta) -> None:
        function = delta.get("function") or {}
        index, given_id = delta.get("index"), delta.get("id") or ""
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        draft = self._latest.get(index)
        # Some servers send pieces of several calls in turn, under one index or none. Only the id
        # tells which call this piece belongs to.
        if draft and given_id and given_id != draft.id:
            earlier = (each for each in reversed(self._drafts) if each.id == given_id)
            draft = next(earlier, draft) if not name or index is None else draft
        if draft is None or _starts_another(draft, given_id, name, arguments):
            if not (name or arguments or given_id):
                return
            if len(self._drafts) == _MAX_CALLS:
                raise ValueError(f"more than {_MAX_CALLS} tool calls")
            draft = _Draft(
                given_id, bool(draft and draft.name == name and given_id in ("", draft.id))
            )
            self._drafts.append(draft)
        self._latest[index] = self._latest[None] = draft
        if name and not draft.name:
            draft.name = name
            self.size += len(name)
        if arguments:
            draft.arguments.append(arguments)
            self.size += len(arguments)

    def finish(self, taken_ids: set[str]) -> Step:
        reason = self.finish_reason or "stop"
        calls = []
        # If the model was cut off, run none of its calls. The last is incomplete, and the others
        # may make sense only together with calls that never came.
        for draft in [] if reason in _CUT_OFF else self._drafts:
            if draft.maybe_echo and not draft.arguments:
                continue
            unique = draft.id and draft.id not in taken_ids
            call_id = draft.id if unique else f"call_{os.urandom(8).hex()}"
            taken_ids.add(call_id)
            calls.append(ToolCall(call_id, draft.name, "".join(draft.arguments).strip() or "{}"))
        reason = "stop" if reason == "tool_calls" and not calls else reason
        return Step("".join(self._text), calls, reason, self._usage)


def _starts_another(draft: _Draft, given_id: str, name: str, arguments: str) -> bool:
    """Some servers give every call the same index or id, and some repeat the name each time."""
    if not name or not draft.name:
        return False
    if name != draft.name or (given_id and draft.id and given_id != draft.id):
        return True
    # The same tool again: a new call only if the one before is complete.
    if not draft.arguments or arguments.lstrip()[:1] not in ("", "{"):
        return False
    return draft.arguments[-1].rstrip().endswith("}") and is_json("".join(draft.arguments))
