"""What the storage routes depend on."""

from typing import Annotated

from fastapi import Depends, Request

from ..web.exchange import exchange_of
from .wiring import Storage


async def get_storage(request: Request) -> Storage:
    storage: Storage = request.app.state.storage
    return storage


async def get_owner(request: Request) -> str:
    return exchange_of(request.scope).caller


Store = Annotated[Storage, Depends(get_storage)]
Owner = Annotated[str, Depends(get_owner)]
