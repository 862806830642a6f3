"""What the storage routes depend on."""

from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from ..web.access import get_caller
from ..web.state import provided
from .owners import owner_for
from .wiring import Storage


async def get_storage(connection: HTTPConnection) -> Storage:
    return provided(connection, Storage)


async def get_owner(connection: HTTPConnection) -> str:
    return owner_for(await get_caller(connection))


Store = Annotated[Storage, Depends(get_storage)]
Owner = Annotated[str, Depends(get_owner)]
