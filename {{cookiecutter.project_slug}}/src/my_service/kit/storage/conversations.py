"""Transactions on conversations. Each checks the owner, so no caller sees another's data."""

import math
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.contract import STATE, Message, text_of
from ..agent.transcript import with_earlier_calls
from ..problems import Problem
from ..web.shape import Shape
from . import steps
from .database import dumps, new_id
from .tables import conversations, turns

c = conversations.c

_NO_ANSWER = "(I was interrupted here, before I could answer.)"
_UNANSWERED_RESULT_CHARS = 2000
_EARLIER_SYSTEM_CHARS = 8000


class Busy(Problem):
    def __init__(self) -> None:
        detail = "another turn is in progress in this conversation"
        super().__init__(409, "conflict", detail, {"retry-after": "1"})


def not_found(what: str) -> Problem:
    return Problem(404, "not_found", f"no such {what}")


def create(connection: sa.Connection, owner: str) -> str:
    identifier = new_id()
    connection.execute(conversations.insert(), {"id": identifier, "owner": owner})
    return identifier


def page(
    connection: sa.Connection, owner: str, before: str | None, limit: int
) -> list[dict[str, Any]]:
    query = sa.select(c.id, c.title).where(c.owner == owner).order_by(c.id.desc()).limit(limit)
    rows = connection.execute(query.where(c.id < before) if before else query)
    return [{"id": row.id, "title": from_json(row.title or '""')} for row in rows]


def read(connection: sa.Connection, owner: str, identifier: str) -> list[Message]:
    _require(connection, owner, identifier)
    messages = []
    for row in connection.execute(_TURNS, {"id": identifier}):
        asked, replies = from_json(row.asked), from_json(row.replies or "[]")
        if not _is_answered(replies):
            asked = [{**message, "unanswered": True} for message in asked]
        messages += asked + replies
    return [{name: each[name] for name in each if name != STATE} for each in messages]


def history(connection: sa.Connection, identifier: str, before: int) -> list[Message]:
    """The turns before this position that were answered, or in which a tool ran.

    Whatever made the model refuse a turn must not spoil all later ones. So a bare question is
    left out, and an unanswered turn's tool results, which may have been too long, are shortened.
    """
    messages = []
    for row in connection.execute(_EARLIER_TURNS, {"id": identifier, "before": before}):
        replies = from_json(row.replies)
        if not _is_answered(replies):
            # Some servers refuse a question that directly follows a tool's result.
            replies = [*map(_shortened, replies), {"role": "assistant", "content": _NO_ANSWER}]
        messages += from_json(row.asked) + replies
    return messages


def size_of(text: str) -> int:
    """JSON's length, or more if it has so many values that they cost more than its text."""
    shape = Shape(math.inf, math.inf)
    shape.feed(text.encode())
    return max(len(text), 40 * shape.values)


def weight_of(messages: list[Message]) -> int:
    """About how many bytes they take in memory."""
    return sum(200 + len(str(each["content"])) for each in messages)


def _is_answered(replies: list[Message]) -> bool:
    return bool(replies) and replies[-1]["role"] == "assistant"


def _shortened(message: Message) -> Message:
    if message["role"] != "tool" or len(message["content"]) <= _UNANSWERED_RESULT_CHARS:
        return message
    return {**message, "content": f"{message['content'][:_UNANSWERED_RESULT_CHARS]}\n[truncated]"}


def continued(earlier: list[Message], asked: list[Message]) -> list[Message]:
    """Clients resend their system message with each turn. Models want it once, and first.

    One that holds the time differs on every turn. So of those between the first and this turn's,
    only the latest are kept.
    """
    messages = earlier + asked
    system = {each["content"]: each for each in messages if each["role"] == "system"}
    now, size = {each["content"] for each in asked if each["role"] == "system"}, 0
    for text in reversed([text for text in list(system)[1:] if text not in now]):
        if (size := size + len(text)) > _EARLIER_SYSTEM_CHARS:
            del system[text]
    return [*system.values(), *(each for each in messages if each["role"] != "system")]


def lock(connection: sa.Connection, identifier: str) -> None:
    """Lock a conversation. Do it before locking any of its runs.

    Deleting a conversation locks them in that order, and the opposite order would deadlock with it.
    """
    connection.execute(locking(identifier))


def locking(identifier: str | sa.ScalarSelect[str]) -> sa.Select[str]:
    return sa.select(c.id).where(c.id == identifier).with_for_update(key_share=True)


def delete(connection: sa.Connection, owner: str, identifier: str) -> None:
    query = conversations.delete().where(c.id == identifier, c.owner == owner)
    if not connection.execute(query).rowcount:
        raise not_found("conversation")
    steps.forget_conversation(connection, identifier)


def begin_turn(
    connection: sa.Connection,
    *,
    owner: str,
    identifier: str,
    asked: list[Message],
    holder: str,
    replica: str | None,
    max_bytes: int,
) -> int:
    """Store the question, and keep other turns out until `end_turn`. Returns its position."""
    text, title = dumps(asked), dumps(text_of(asked[-1])[:80])
    values = {"key": identifier, "who": owner, "holder": holder, "replica": replica, "first": title}
    row = connection.execute(_CLAIM, values | {"added": size_of(text)}).first()
    if row is None:
        _require(connection, owner, identifier)
        raise Busy
    if row.size > max_bytes:
        raise Problem(413, "body_too_large", f"the conversation would pass {max_bytes} bytes")
    connection.execute(_ASK, {"conversation_id": identifier, "position": row.turns, "asked": text})
    return int(row.turns)


def resume_turn(
    connection: sa.Connection, owner: str, identifier: str, holder: str, replica: str
) -> None:
    """Like `begin_turn`, for another attempt at a question that is stored already."""
    free = conversations.update().where(c.id == identifier, c.owner == owner, c.holder.is_(None))
    if not connection.execute(free.values(holder=holder, replica=replica)).rowcount:
        _require(connection, owner, identifier)
        raise Busy


def position_held(connection: sa.Connection, identifier: str, holder: str) -> int | None:
    """The position of `holder`'s turn, or None if that turn has ended."""
    query: sa.Select[int] = sa.select(c.turns).where(c.id == identifier, c.holder == holder)
    return connection.scalar(query)


def save_tool_calls(
    connection: sa.Connection, identifier: str, position: int, replies: list[Message]
) -> None:
    """Store what an unanswered turn has done so far. It works after the turn has ended too."""
    lock(connection, identifier)
    _store_replies(connection, identifier, position, replies)


def end_turn(
    connection: sa.Connection,
    identifier: str,
    holder: str,
    replies: list[Message] | None = None,
    position: int | None = None,
) -> bool:
    """Store any replies, by default in the last turn. False if `holder` has lost its turn."""
    last = connection.scalar(_RELEASE, {"key": identifier, "who": holder})
    if last is not None and replies:
        _store_replies(connection, identifier, position or last, replies)
    return last is not None


def _store_replies(
    connection: sa.Connection, identifier: str, position: int, replies: list[Message]
) -> None:
    turn = {"key": identifier, "at": position}
    before = connection.scalar(_REPLIES, turn) or ""
    earlier = from_json(before or "[]")
    # An answer is final. A write after it is a replayed request, or one that timed out and is late.
    if not _is_answered(earlier):
        text = dumps(with_earlier_calls(earlier, replies))
        connection.execute(_ANSWER, turn | {"replies": text})
        connection.execute(_GROW, {"key": identifier, "added": size_of(text) - size_of(before)})


def held_by_requests(connection: sa.Connection) -> list[sa.Row[str, str, str]]:
    return list(connection.execute(sa.select(c.id, c.holder, c.replica).where(c.replica > "")))


def _require(connection: sa.Connection, owner: str, identifier: str) -> None:
    if not connection.scalar(sa.select(c.id).where(c.id == identifier, c.owner == owner)):
        raise not_found("conversation")


# Every turn runs these, and building a statement costs more than running it.
_key, _who = sa.bindparam("key", type_=sa.String), sa.bindparam("who", type_=sa.String)
_TURNS = (
    sa.select(turns.c.asked, turns.c.replies)
    .where(turns.c.conversation_id == sa.bindparam("id"))
    .order_by(turns.c.position)
)
_EARLIER_TURNS = _TURNS.where(
    turns.c.replies.is_not(None), turns.c.position < sa.bindparam("before")
)
_CLAIM = (
    conversations.update()
    .where(c.id == _key, c.owner == _who, c.holder.is_(None))
    .values(turns=c.turns + 1, size=c.size + sa.bindparam("added"))
    .values(title=sa.func.coalesce(c.title, sa.bindparam("first")))
    .returning(c.turns, c.size)
)
_RELEASE = (
    conversations.update()
    .where(c.id == _key, c.holder == _who)
    .values(holder=None, replica=None)
    .returning(c.turns)
)
_ASK = turns.insert()
_GROW = conversations.update().where(c.id == _key).values(size=c.size + sa.bindparam("added"))
_ONE_TURN = (turns.c.conversation_id == _key) & (turns.c.position == sa.bindparam("at"))
_REPLIES = sa.select(turns.c.replies).where(_ONE_TURN)
_ANSWER = turns.update().where(_ONE_TURN)
