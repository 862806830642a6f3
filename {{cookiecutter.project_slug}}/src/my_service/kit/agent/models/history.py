"""Mend a history so that the strictest model server accepts it.

Clients, cancelled turns and models themselves all leave flaws that one server ignores and another
answers with a 400, on this turn and on every later one.
"""

import re
from itertools import groupby
from typing import Any
from zlib import crc32

from ..contract import Message, as_object

_NO_RESULT = "Error: this call has no result"
_NO_ANSWER = "(I did not answer.)"


def mended(messages: list[Message]) -> list[Message]:
    """One system message first. Then user and assistant in turn, each call with its result."""
    system = [each["content"] for each in messages if each["role"] == "system" and each["content"]]
    turns: list[Message] = []
    for message in _paired(messages):
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": _NO_ANSWER})
        turns.append(message)
    turns = [_as_one([*same]) for _, same in groupby(turns, _speaker)]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": "(The chat begins.)"})
    if turns[-1]["role"] == "assistant" and messages[-1]["role"] == "user":
        turns.append({"role": "user", "content": "(empty)"})
    return [{"role": "system", "content": "\n\n".join(system)}, *turns] if system else turns


def _paired(messages: list[Message]) -> list[Message]:
    """Give each call an id of its own, and put its result straight after it."""
    turns: list[Message] = []
    taken: set[str] = set()
    waiting: dict[str, list[Message]] = {}  # By the id that was given. Each stands in for a result.
    for message in messages:
        role, content = message["role"], message.get("content")
        if role == "tool" and waiting.get(message["tool_call_id"]):
            waiting[message["tool_call_id"]].pop()["content"] = content or "(empty)"
        elif role == "tool":  # A client that trims its history may have dropped the call.
            turns.append({"role": "user", "content": f"(A tool returned: {content})"})
        elif role == "assistant" and (given := message.get("tool_calls")):
            calls = [_call(each, taken) for each in given]
            content = content if _says_something(message) else None
            results = [_missing_result(call["id"]) for call in calls]
            turns += [{**_named(message), "content": content, "tool_calls": calls}, *results]
            waiting |= {call["id"]: [] for call in given}
            for call, result in zip(reversed(given), reversed(results), strict=True):
                waiting[call["id"]].append(result)
        elif role != "system" and _says_something(message):
            if isinstance(content, list):
                message = {**message, "content": [p for p in content if p.get("text", "?").strip()]}
            turns.append(_named(message))
    return turns


def _says_something(message: Message) -> bool:
    content = message.get("content")
    return bool(content) and not (isinstance(content, str) and content.isspace())


def _missing_result(identifier: str) -> Message:
    return {"role": "tool", "tool_call_id": identifier, "content": _NO_RESULT}


def _named(message: Message) -> Message:
    """Without its calls, and with a `name` that OpenAI takes."""
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**plain, "name": _as_a_name(plain["name"])} if "name" in plain else plain


def _as_a_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text[:64], flags=re.ASCII) or "unnamed"


def _call(call: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    identifier, arguments = call["id"], call["function"]["arguments"]
    while not identifier or identifier in taken:  # Not random, which would spoil prompt caching.
        identifier = f"{crc32(f'{identifier} {len(taken)}'.encode()):09x}"
    taken.add(identifier)
    function = {
        "name": _as_a_name(call["function"]["name"]),
        "arguments": "{}" if as_object(arguments) is None else arguments,
    }
    return {**call, "id": identifier, "function": function}


def _speaker(message: Message) -> object:
    return message["role"], message.get("tool_call_id")


def _as_one(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    last, has_several_speakers = dict(messages[-1]), len({m.get("name") for m in messages}) > 1
    contents: list[Any] = []
    for each in messages:
        if has_several_speakers and "name" in each:
            contents.append(f"{each['name']}:")
            last.pop("name", None)
        contents += filter(None, [each["content"]])
    if all(isinstance(each, str) for each in contents):
        return {**last, "content": "\n\n".join(contents)}
    return {**last, "content": [part for each in contents for part in _parts(each)]}


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
