"""Carry a turn across a call to one of the client's own tools.

The client is shown only its own calls, because it would try to run ours. So the history that it
sends back lacks our tools' results, and the model would call them again: a second refund. It also
lacks what the provider attached. Both are put on the shelf, and the first call's id finds them.
"""

import os
from dataclasses import replace

from .contract import STATE, Message, ToolCall
from .records import digest
from .shelf import Shelf

_KEPT, _KEPT_AFTER_TOOLS = "call_kept_", "call_used_"
_MOST_LOOKED_UP = 32


async def hand_over(
    shelf: Shelf, caller: str, messages: list[Message], calls: tuple[ToolCall, ...]
) -> list[ToolCall]:
    """`messages` are the turn's so far. Returns the calls as the client is to see them."""
    used_tools = any(message["role"] == "tool" for message in messages)
    if not (used_tools or STATE in messages[0]):
        return list(calls)
    ticket = (_KEPT_AFTER_TOOLS if used_tools else _KEPT) + os.urandom(12).hex()
    _, write = await shelf.open(digest(caller, "handover", ticket), None)
    await write("turn", {"result": {"messages": messages, "id": calls[0].id}})
    return [replace(calls[0], id=ticket), *calls[1:]]


async def take_back(shelf: Shelf, caller: str, given: list[Message]) -> tuple[list[Message], bool]:
    """Return the whole history, and whether tools ran in this turn of which the record is lost."""
    with_tickets = [place for place, message in enumerate(given) if _ticket_in(message)]
    wanted = set(with_tickets[-_MOST_LOOKED_UP:])
    messages: list[Message] = []
    real_ids: dict[str, str] = {}
    in_doubt = False
    for place, message in enumerate(given):
        if place in wanted:
            ticket = _ticket_in(message)
            kept, _ = await shelf.open(digest(caller, "handover", ticket), None)
            if "turn" in kept:
                messages += kept["turn"]["result"]["messages"]
                real_ids[ticket] = kept["turn"]["result"]["id"]
                continue
            in_doubt = in_doubt or ticket.startswith(_KEPT_AFTER_TOOLS)
        elif message.get("tool_call_id") in real_ids:
            message = {**message, "tool_call_id": real_ids[message["tool_call_id"]]}
        elif message["role"] == "user":
            in_doubt = False
        messages.append(message)
    return messages, in_doubt


def _ticket_in(message: Message) -> str:
    identifiers = (call["id"] for call in message.get("tool_calls", ()))
    return next((each for each in identifiers if each.startswith((_KEPT, _KEPT_AFTER_TOOLS))), "")
