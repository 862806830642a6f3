"""The chat page. To remove it, delete the three mentions of `page` in `app.py`."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from ...runtime.lifespan import Runtime
from ...web.state import provided

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": (path.read_bytes(), media_type)
    for path in Path(__file__).parent.iterdir()
    if (media_type := _TYPES.get(path.suffix))
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
PATHS = {f"GET {path}" for path in (*_FILES, "/page/config")}

router = APIRouter(include_in_schema=False)


@router.get("/page/config")
async def config(request: Request) -> dict[str, Any]:
    settings = provided(request, Runtime).settings
    return {
        "name": request.app.title,
        "budget": settings.budget_of_a_chat(),
        "needs_key": bool(settings.api_keys),
        "scripted": settings.model_name == "scripted",
    }


async def file(request: Request) -> Response:
    content, media_type = _FILES[request.scope["route"].path]
    return Response(content, headers=_HEADERS, media_type=media_type)


for _path in _FILES:
    router.add_api_route(_path, file)
