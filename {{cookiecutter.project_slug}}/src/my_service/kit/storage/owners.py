"""Whose a row is. It belongs to a caller's name, so it outlives any one key."""

import hashlib
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from .tables import conversations, runs


def owner_for(caller: str) -> str:
    """`identify` may return any text. What the column cannot hold is hashed, and marked as such."""
    if len(caller) <= 64 and caller.isprintable() and not caller.startswith("#"):
        return caller
    return "#" + hashlib.sha256(caller.encode(errors="surrogatepass")).hexdigest()[:63]


def adopt(connection: sa.Connection, former_ids: Mapping[str, Sequence[str]]) -> None:
    """Give each name what its keys stored while they were callers of their own."""
    names = {former: name for name, each in former_ids.items() for former in each}
    found = sa.union(
        *(sa.select(t.c.owner).where(t.c.owner.in_(names)) for t in (conversations, runs))
    )
    for former in sorted(connection.scalars(found)):
        owner, theirs = owner_for(names[former]), runs.alias()
        # Two of its keys may have used one Idempotency-Key, which is unique for each owner.
        used = sa.select(theirs.c.idempotency_key).where(theirs.c.owner == owner)
        clashing = runs.update().where(runs.c.owner == former, runs.c.idempotency_key.in_(used))
        mine = conversations.update().where(conversations.c.owner == former)
        connection.execute(mine.values(owner=owner))
        connection.execute(clashing.values(idempotency_key=None))
        moved = runs.update().where(runs.c.owner == former)
        connection.execute(moved.values(owner=owner, caller=None))
