"""Keep whatever a provider attaches to its reply, to give it back with the history.

Gemini refuses a tool call that comes back without its `extra_content`, DeepSeek a step without its
`reasoning_content`, and others need `reasoning_details` or `thinking_blocks`. Providers keep adding
such fields, so any that we do not know is kept.
"""

from typing import Any

# These describe the stream or the answer. A server may refuse them in a request.
_NOT_STATE = frozenset(
    {"role", "content", "refusal", "tool_calls", "function_call", "name", "id", "type", "function"}
    | {"index", "channel", "annotations", "audio", "citations", "images", "executed_tools"}
)
_TEXTS = ("text", "summary", "thinking")
# Google documents this value for a call that Gemini did not make.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class Attachments:
    """Takes the fields in pieces, as they are streamed."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: dict[str, list[Any]] = {}

    def add(self, delta: dict[str, Any]) -> None:
        for name in delta.keys() - _NOT_STATE:
            if isinstance(value := delta[name], str | list | dict):
                self._pieces.setdefault(name, []).append(value)
                self.size += len(value if isinstance(value, str) else repr(value)) if value else 0

    def fields(self) -> dict[str, Any]:
        joined = {name: _joined(name, pieces) for name, pieces in self._pieces.items()}
        # DeepSeek wants its field back even when it was empty.
        return {name: each for name, each in joined.items() if each or name == "reasoning_content"}


def with_attachments(target: dict[str, Any], fields: object) -> dict[str, Any]:
    """They may have been through a client's hands, so they replace nothing."""
    if not isinstance(fields, dict):
        return target
    return {**{name: each for name, each in fields.items() if name not in _NOT_STATE}, **target}


def with_stand_ins(messages: list[dict[str, Any]], refusal: str) -> list[dict[str, Any]]:
    """A step by another model, or from a client's history, lacks the field that `refusal` names."""
    on_step = {"reasoning_content": ""} if "reasoning_content" in refusal else {}
    on_call = _UNSIGNED if "thought_signature" in refusal else {}
    return [
        {**on_step, **each, "tool_calls": [on_call | call for call in each["tool_calls"]]}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def _joined(name: str, pieces: list[Any]) -> Any:
    pieces = [each for each in pieces if type(each) is type(pieces[-1])]
    if isinstance(pieces[0], list):
        return _blocks([item for each in pieces for item in each])
    if isinstance(pieces[0], dict):
        names = dict.fromkeys(name for each in pieces for name in each)
        return {key: _joined(key, [each[key] for each in pieces if key in each]) for key in names}
    if not isinstance(pieces[0], str):
        return pieces[-1]
    is_prose = name.startswith(("reasoning", *_TEXTS))
    is_repeated = len(set(filter(None, pieces))) == 1
    return max(pieces) if is_repeated and not is_prose else "".join(pieces)


def _blocks(items: list[Any]) -> list[Any]:
    """A signed block of thought arrives as many items. Its signature holds only for the whole."""
    groups: list[list[Any]] = []
    for item in items:
        if groups and _continues(groups[-1][-1], item):
            groups[-1].append({name: each for name, each in item.items() if each is not None})
        else:
            groups.append([item])
    return [_joined("", group) if len(group) > 1 else group[0] for group in groups]


def _continues(last: Any, item: Any) -> bool:
    return (
        isinstance(last, dict)
        and isinstance(item, dict)
        and all(last.get(name) == item.get(name) for name in ("type", "index"))
        and any(name in last for name in _TEXTS)
        and not last.get("signature")
    )
