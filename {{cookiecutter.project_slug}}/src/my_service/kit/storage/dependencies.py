"""What the storage routes depend on."""

from typing import Annotated

from fastapi import Depends, Request

from ..web.exchange import exchange_of
from ..web.state import provided
from .wiring import Storage


async def get_storage(request: Request) -> Storage:
    return provided(request, Storage)


async def get_owner(request: Request) -> str:
    return exchange_of(request.scope).caller


Store = Annotated[Storage, Depends(get_storage)]
Owner = Annotated[str, Depends(get_owner)]
