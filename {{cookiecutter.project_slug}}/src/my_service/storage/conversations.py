"""Transactions on conversations. Each checks the owner, so one key cannot see another's data."""

from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from ..agent.contract import Message
from ..web.problems import Problem
from .database import dumps, new_id
from .tables import conversations, turns

c = conversations.c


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
    for asked, replies in connection.execute(_TURNS, {"id": identifier}):
        if replies is None:
            messages += [{**message, "unanswered": True} for message in from_json(asked)]
        else:
            messages += from_json(asked) + from_json(replies)
    return messages


def history(connection: sa.Connection, identifier: str) -> list[Message]:
    """Answered turns only. A question that the model refuses must not spoil all later ones."""
    rows = connection.execute(_ANSWERED_TURNS, {"id": identifier})
    return [message for row in rows for text in row for message in from_json(text)]


def continued(earlier: list[Message], asked: list[Message]) -> list[Message]:
    """Clients resend their system message with each turn. Models want it once, and first."""
    messages = earlier + asked
    system = {each["content"]: each for each in messages if each["role"] == "system"}
    return [*system.values(), *(each for each in messages if each["role"] != "system")]


def lock(connection: sa.Connection, identifier: sa.ScalarSelect[str]) -> None:
    """Take a conversation before its run, as a cascading delete does, or the two deadlock."""
    connection.execute(sa.select(c.id).where(c.id == identifier).with_for_update())


def delete(connection: sa.Connection, owner: str, identifier: str) -> None:
    query = conversations.delete().where(c.id == identifier, c.owner == owner)
    if not connection.execute(query).rowcount:
        raise not_found("conversation")


def begin_turn(
    connection: sa.Connection,
    *,
    owner: str,
    identifier: str,
    asked: list[Message],
    holder: str,
    replica: str | None,
    max_bytes: int,
) -> None:
    """Store the question, and keep other turns out until `end_turn`."""
    text, title = dumps(asked), dumps(asked[-1]["content"][:80])
    values = {"key": identifier, "who": owner, "holder": holder, "replica": replica, "first": title}
    row = connection.execute(_CLAIM, values | {"added": len(text)}).first()
    if row is None:
        _require(connection, owner, identifier)
        raise Busy
    if row.size > max_bytes:
        raise Problem(413, "body_too_large", f"the conversation would pass {max_bytes} bytes")
    connection.execute(_ASK, {"conversation_id": identifier, "position": row.turns, "asked": text})


def end_turn(
    connection: sa.Connection,
    identifier: str,
    holder: str,
    replies: list[Message] | None = None,
) -> bool:
    """Store the replies, if there are any. Returns false if the turn is no longer `holder`'s."""
    text = dumps(replies)
    added = len(text) if replies else 0
    position = connection.scalar(_RELEASE, {"key": identifier, "who": holder, "added": added})
    if position is not None and replies:
        connection.execute(_ANSWER, {"key": identifier, "at": position, "replies": text})
    return position is not None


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
_ANSWERED_TURNS = _TURNS.where(turns.c.replies.is_not(None))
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
    .values(holder=None, replica=None, size=c.size + sa.bindparam("added"))
    .returning(c.turns)
)
_ASK = turns.insert()
_ANSWER = turns.update().where(
    turns.c.conversation_id == _key, turns.c.position == sa.bindparam("at")
)
