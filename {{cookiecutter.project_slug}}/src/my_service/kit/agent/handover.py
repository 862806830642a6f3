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
_MOST_LOOKED_UP = 256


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
    tickets = [_ticket_in(message) for message in given]
    wanted = set([*filter(None, tickets)][-_MOST_LOOKED_UP:])
    messages: list[Message] = []
    real_ids: dict[str, str] = {}
    in_doubt = False
    for ticket, message in zip(tickets, given, strict=True):
        if ticket in wanted:
            wanted.remove(ticket)  # Or a small request could grow into a huge one.
            kept, _ = await shelf.open(digest(caller, "handover", ticket), None)
            if "turn" in kept:
                record = kept["turn"]["result"]
                real_ids[ticket] = record["id"]
                theirs = {real_ids.get(c["id"], c["id"]): c for c in message["tool_calls"]}
                messages += (_as_the_client_has_it(each, theirs) for each in record["messages"])
                continue
        if message.get("tool_call_id") in real_ids:
            message = {**message, "tool_call_id": real_ids[message["tool_call_id"]]}
        is_lost = ticket.startswith(_KEPT_AFTER_TOOLS) and ticket not in real_ids
        in_doubt = is_lost or (in_doubt and message["role"] != "user")
        messages.append(message)
    return messages, in_doubt


def _as_the_client_has_it(message: Message, theirs: dict[str, Message]) -> Message:
    """It may have shortened its own calls, to make room."""
    if "tool_calls" not in message:
        return message
    calls = [{**theirs.get(call["id"], call), "id": call["id"]} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _ticket_in(message: Message) -> str:
    identifiers = (call["id"] for call in message.get("tool_calls", ()))
    return next((each for each in identifiers if each.startswith((_KEPT, _KEPT_AFTER_TOOLS))), "")
