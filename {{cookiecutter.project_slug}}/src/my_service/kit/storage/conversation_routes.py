"""Create, list, read and delete conversations. `POST /v1/chat` continues one."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel

from ..agent.routes import Id
from ..concurrency import memory
from . import conversations
from .dependencies import Owner, Store

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])


class Summary(BaseModel):
    id: str
    title: str = ""


class Page(BaseModel):
    conversations: list[Summary]
    next: str | None


class Conversation(BaseModel):
    id: str
    messages: list[dict[str, Any]]


@router.post("", status_code=201)
async def create_conversation(store: Store, owner: Owner) -> Summary:
    return Summary(id=await store.database.run(conversations.create, owner))


@router.get("")
async def list_conversations(
    store: Store,
    owner: Owner,
    cursor: Annotated[str | None, Query(pattern="^[0-9a-f]{32}$")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Page:
    """Newest first. For the next page, pass `next` as `cursor`."""
    rows = await store.database.run(conversations.page, owner, cursor, limit + 1)
    found = [Summary(**row) for row in rows[:limit]]
    return Page(conversations=found, next=found[-1].id if len(rows) > limit else None)


@router.get("/{identifier}")
async def read_conversation(store: Store, owner: Owner, identifier: Id) -> Conversation:
    messages = await store.database.run(conversations.read, owner, identifier)
    memory.hold(4 * conversations.weight_of(messages))
    return Conversation(id=identifier, messages=messages)


@router.delete("/{identifier}", status_code=204)
async def delete_conversation(store: Store, owner: Owner, identifier: Id) -> None:
    """Its runs go with it, and one that is in progress stops."""
    await store.database.run(conversations.delete, owner, identifier)
