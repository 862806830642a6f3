"""Put streamed tool calls together. No two servers number, name or split them in the same way."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..contract import as_object
from .opaque import Attachments

_MAX_CALLS = 1024


class Malformed(ValueError):
    """Its words go to the log, so they describe the chunk and never quote it."""


@dataclass
class Draft:
    id: str
    index: str | None
    maybe_echo: bool
    """Whether it has the same name as the call before it, and no id of its own.

    Some servers resend a finished call's name. If no arguments follow, it is a duplicate and is
    dropped.
    """
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    attachments: Attachments = field(default_factory=Attachments)


class Drafts:
    def __init__(self, offered: Collection[str]) -> None:
        self.size = 0
        self._offered = offered
        self._all: list[Draft] = []
        self._latest: dict[str | None, Draft] = {}

    def complete(self) -> list[Draft]:
        """A call that comes again, with the same id, index and arguments, is still one call."""
        calls: dict[object, Draft] = {}
        for each in self._all:
            if each.arguments or not each.maybe_echo:
                arguments = "".join(each.arguments)
                meaning = json.dumps(as_object(arguments) or arguments, sort_keys=True)
                calls.setdefault((each.id or id(each), each.index, each.name, meaning), each)
        return list(calls.values())

    def add(self, delta: Any) -> None:
        if not isinstance(delta, dict) or not isinstance(delta.get("function") or {}, dict):
            raise Malformed("a tool call is not an object")
        function = delta.get("function") or {}
        index = None if delta.get("index") is None else str(delta["index"])
        given_id, name = str(delta.get("id") or ""), str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        draft = self._latest.get(index)
        # Some servers send pieces of several calls in turn, under one index or none. Only the id
        # tells which call this piece belongs to.
        if draft and given_id and given_id != draft.id:
            earlier = (each for each in reversed(self._all) if each.id == given_id)
            draft = next(earlier, draft) if not name or index is None else draft
        if draft and given_id in ("", draft.id) and (whole := self._longer_name(draft, name)):
            draft.name = name = whole
        if draft is None or _starts_another(draft, given_id, name, arguments):
            if not (name or arguments or given_id):
                return
            if len(self._all) == _MAX_CALLS:
                raise Malformed(f"more than {_MAX_CALLS} tool calls")
            same = bool(draft and draft.name == name and given_id in ("", draft.id))
            self._all.append(draft := Draft(given_id, index, same))
        self._latest[index] = self._latest[None] = draft
        self.size += len(arguments) + (0 if draft.name else len(name)) - draft.attachments.size
        draft.id, draft.name = draft.id or given_id, draft.name or name
        if draft.arguments == ["{}"] and arguments.startswith("{"):  # It only held the place.
            draft.arguments.clear()
        if arguments:
            draft.arguments.append(arguments)
        draft.attachments.add(delta)
        self.size += draft.attachments.size

    def _longer_name(self, draft: Draft, piece: str) -> str | None:
        """A name may come in pieces, or again and again as it grows. The tools' names tell."""
        if not (draft.name and piece) or draft.arguments:
            return None
        for name in (draft.name + piece, piece):
            grows = name.startswith(draft.name) and name != draft.name
            if grows and any(each.startswith(name) for each in self._offered):
                return name
        return None


def _starts_another(draft: Draft, given_id: str, name: str, arguments: str) -> bool:
    """Some servers give every call the same index or id, and some repeat the name each time."""
    if not name or not draft.name:
        return False
    if name != draft.name or (given_id and draft.id and given_id != draft.id):
        return True
    # The same tool again: a new call only if the one before is complete.
    if not draft.arguments or arguments.lstrip()[:1] not in ("", "{"):
        return False
    closed = draft.arguments[-1].rstrip().endswith("}")
    return closed and as_object("".join(draft.arguments)) is not None
