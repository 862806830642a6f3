"""Put a model's streamed chunks together, whichever dialect of OpenAI's format they are in.

Any shape whose meaning is plain is read. A schema would refuse a whole answer over one odd field.
"""

import json
from collections.abc import Collection
from typing import Any

from pydantic_core import from_json

from ..events import Event
from .contract import Step, ToolCall, Usage, unique_call_id
from .models.calls import Drafts, Malformed
from .models.opaque import Attachments

# Every finish reason that is not a failure, under OpenAI's name for it. Servers keep adding ways
# to say that they gave up, so a reason that is not listed here is an error.
_FINISH_REASONS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_call", "tool_use", "function_call"], "tool_calls"),
    **dict.fromkeys(["length", "max_tokens"], "length"),
    "content_filter": "content_filter",
}
_JOIN_UP_TO = 4096  # Characters in one event. Each join copies the text so far.
CUT_OFF = ("length", "content_filter")


class ModelFailed(Exception):
    """The model server put an error in its stream."""


class Assembler:
    def __init__(self, offered: Collection[str] = ()) -> None:
        self.finish_reason: str | None = None
        self.usage: dict[str, Any] = {}
        self._text: list[str] = []
        self._text_size = 0
        self._drafts, self._attachments = Drafts(offered), Attachments()
        self._halves: dict[str, str] = {}
        self._has_odd_text = False

    @property
    def size(self) -> int:
        """Characters of text, reasoning and tool calls so far. It grows only with progress."""
        return self._text_size + self._drafts.size + self._attachments.size

    def feed(self, data: bytes, events: list[Event]) -> None:
        """Take one chunk, and add its text to `events`. Raises `Malformed` or `ModelFailed`."""
        try:
            chunk = from_json(data)
        except ValueError as refusal:
            if "recursion" in str(refusal):
                raise Malformed("it is nested too deeply") from None
            chunk = self._parse_leniently(data)
        if not isinstance(chunk, dict):
            if isinstance(chunk, list) and chunk and isinstance(chunk[0], dict):
                raise ModelFailed(chunk[0])  # Gemini wraps its errors in a list.
            raise Malformed("it is not an object")
        if error := chunk.get("error") or ("choices" not in chunk and chunk.get("message")):
            raise ModelFailed(error if "error" in chunk else chunk)
        # Some servers send usage more than once. Each is the total so far, so the last one counts.
        if (usage := chunk.get("usage")) and isinstance(usage, dict):
            self.usage = usage
        try:
            for choice in chunk.get("choices") or ():
                self._take(choice, events)
        except (AttributeError, TypeError):
            raise Malformed("`choices` or a `delta` has the wrong type") from None

    def _parse_leniently(self, data: bytes) -> Any:
        """For half an emoji, or a raw line break in a string."""
        self._has_odd_text = True
        try:
            return json.loads(data.decode(errors="replace"), strict=False)
        except (ValueError, RecursionError):
            raise Malformed("it is not JSON") from None

    def _take(self, choice: Any, events: list[Event]) -> None:
        if error := choice.get("error"):
            raise ModelFailed(error)
        # A server that ignores `stream` sends a whole message.
        delta = choice["delta"] if "delta" in choice else choice.get("message")
        if delta and len(delta) == 1 and isinstance(text := delta.get("content"), str):
            self._say("token", text, events)  # Nearly every chunk.
        elif delta:
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            self._say("reasoning", thought if isinstance(thought, str) else "", events)
            self._read_content("token", delta.get("content") or delta.get("refusal"), events)
            calls = delta.get("tool_calls") or []
            for call in [calls] if isinstance(calls, dict) else calls:
                self._drafts.add(call)
            if function := delta.get("function_call"):
                self._drafts.add({"function": function})
            self._attachments.add(delta)
        if (reason := choice.get("finish_reason")) and reason != "null":
            if reason.lower() not in _FINISH_REASONS:
                raise ModelFailed(f"finish reason {reason}")
            if self.finish_reason not in CUT_OFF:  # A closing "stop" does not undo a cut.
                self.finish_reason = _FINISH_REASONS[reason.lower()]

    def _read_content(self, kind: str, content: Any, events: list[Event]) -> None:
        if isinstance(content, str):
            self._say(kind, content, events)
        elif isinstance(content, list):
            for part in content:
                self._read_content(kind, part, events)
        elif isinstance(content, dict):  # A part with no text, such as a reference, adds nothing.
            thought = content.get("thinking") or content.get("summary")
            is_thought = thought or content.get("type") in ("thinking", "reasoning")
            text = thought or content.get("text") or content.get("refusal")
            self._read_content("reasoning" if is_thought else kind, text, events)
        elif content is not None:
            raise Malformed(f"`content` is a {type(content).__name__}")

    def _say(self, kind: str, text: str, events: list[Event]) -> None:
        if self._has_odd_text:  # An emoji may be split between two chunks.
            text = self._halves.pop(kind, "") + text
            if "\ud800" <= text[-1:] <= "\udbff":
                text, self._halves[kind] = text[:-1], text[-1]
            text = well_formed(text)
        if text:
            self._text_size += len(text)
            # What has arrived together goes on together.
            if events and events[-1].name == kind and len(events[-1].data["text"]) < _JOIN_UP_TO:
                events[-1].data["text"] += text
            else:
                events.append(Event(kind, {"text": text}))
            if kind == "token":
                self._text.append(text)

    def finish(self, taken_ids: set[str], model: str) -> Step:
        reason = self.finish_reason or "stop"
        calls, on_calls = [], {}
        # If the model was cut off, run none of its calls. The last is incomplete, and the others
        # may make sense only together with calls that never came.
        for draft in [] if reason in CUT_OFF else self._drafts.complete():
            arguments = well_formed("".join(draft.arguments)).strip() or "{}"
            call_id = unique_call_id(well_formed(draft.id), taken_ids)
            calls.append(ToolCall(call_id, well_formed(draft.name), arguments))
            if fields := draft.attachments.fields():
                on_calls[call_id] = fields
        reason = "stop" if reason == "tool_calls" and not calls else reason
        state = {}
        if (on_message := self._attachments.fields()) or on_calls:
            state = {"model": model, "message": on_message, "calls": on_calls}
            if self._has_odd_text:
                state = json.loads(well_formed(json.dumps(state, ensure_ascii=False)))
        read, written = self.count("prompt_tokens"), self.count("completion_tokens")
        usage = Usage(read, written, self.count("total_tokens") or read + written)
        return Step("".join(self._text), calls, reason, usage, state)

    def count(self, *path: str) -> int:
        """A figure from the usage, or 0."""
        found: Any = self.usage
        for name in path:
            found = found.get(name) if isinstance(found, dict) else None
        text = str(found).removesuffix(".0")
        return int(text) if text.isdecimal() and len(text) < 16 else 0


def well_formed(text: str) -> str:
    """Join the halves of each emoji. A half that is left alone could not be sent or stored."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
