"""The chat page. To remove it, delete the three mentions of `page` in `app.py`."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from ...runtime.lifespan import Runtime
from ...web.state import provided

_FOLDER = Path(__file__).parent
_SCRIPT = "text/javascript"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": _SCRIPT, ".mjs": _SCRIPT}
_FILES = {
    f"/page/{path.relative_to(_FOLDER).as_posix()}": (path.read_bytes(), media_type)
    for path in _FOLDER.rglob("*")
    if (media_type := _TYPES.get(path.suffix))
}
_FILES["/"] = _FILES.pop("/page/index.html")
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
    # [agent only] budget = settings.budget_of_a_chat()
    budget = settings.run_budget  # [storage]
    return {
        "name": request.app.title,
        "budget": budget,
        "needs_key": bool(settings.api_keys or settings.callers or settings.auth == "custom"),
        "scripted": settings.model_name == "scripted",
    }


async def file(request: Request) -> Response:
    content, media_type = _FILES[request.scope["route"].path]
    return Response(content, headers=_HEADERS, media_type=media_type)


for _path in _FILES:
    router.add_api_route(_path, file)
