"""Mend a conversation so that the strictest model server accepts it.

Clients, cancelled turns and models themselves all leave flaws that one server ignores and another
answers with a 400, on this turn and on every later one.
"""

import re
from itertools import groupby
from typing import Any

from ..contract import Message, as_object

_NO_RESULT = "Error: this call has no result"
_NO_ANSWER = "(I did not answer.)"


def mended(messages: list[Message]) -> list[Message]:
    """One system message first. Then user and assistant in turn, each call with its result."""
    system = [each["content"] for each in messages if each["role"] == "system" and each["content"]]
    turns: list[Message] = []
    waiting: dict[str, None] = {}  # The calls that have no result yet, in order.
    for message in messages:
        role = message["role"]
        if role == "tool" and message["tool_call_id"] in waiting:
            del waiting[message["tool_call_id"]]
            turns.append(message if message["content"] else {**message, "content": "(empty)"})
        elif role == "tool":  # A client that trims its history may have dropped the call.
            if not waiting:
                _add(turns, {"role": "user", "content": f"(A tool returned: {message['content']})"})
        elif role != "system" and (_says_something(message) or message.get("tool_calls")):
            turns += map(_missing_result, waiting)
            _add(turns, message if role == "user" else _assistant(message))
            waiting = dict.fromkeys(call["id"] for call in message.get("tool_calls") or ())
    turns += map(_missing_result, waiting)
    turns = [_as_one([*same]) for _, same in groupby(turns, _speaker)]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": "(The conversation begins.)"})
    return [{"role": "system", "content": "\n\n".join(system)}, *turns] if system else turns


def _says_something(message: Message) -> bool:
    content = message.get("content")
    return bool(content) and not (isinstance(content, str) and content.isspace())


def _missing_result(identifier: str) -> Message:
    return {"role": "tool", "tool_call_id": identifier, "content": _NO_RESULT}


def _assistant(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    if not (calls := message["tool_calls"]):
        return plain
    content = message["content"] if _says_something(message) else None
    return {**plain, "content": content, "tool_calls": [*map(_call, calls)]}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    function = {
        "name": re.sub(r"[^\w.-]", "_", name[:64], flags=re.ASCII) or "unnamed",
        "arguments": "{}" if as_object(arguments) is None else arguments,
    }
    return {**call, "function": function}


def _add(turns: list[Message], message: Message) -> None:
    if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
        turns.append({"role": "assistant", "content": _NO_ANSWER})
    turns.append(message)


def _speaker(message: Message) -> object:
    return message["role"], message.get("name"), message.get("tool_call_id")


def _as_one(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    contents = [each["content"] for each in messages if each["content"]]
    if all(isinstance(each, str) for each in contents):
        return {**messages[-1], "content": "\n\n".join(contents)}
    return {**messages[-1], "content": [part for each in contents for part in _parts(each)]}


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
