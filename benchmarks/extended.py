"""The generated service, with routes that its owner has added."""

from importlib import import_module
from typing import Any

from fastapi import Request

from .routes import router, uploads

app, kit, service = (import_module(f"bench_agent.{name}") for name in ("app", "kit", "service"))


async def search(request: Request, q: str) -> dict[str, Any]:
    sources = kit.provided(request, service.Resources).sources

    async def ask(name: str) -> tuple[str, Any]:
        response = await sources[name].get("", params={"q": q})
        return name, response.raise_for_status().json()

    return {"results": dict(await kit.fan_out(ask, sources, limit=64)), "errors": {}}


app.app.get("/own/search")(search)
app.app.include_router(router)
app.app.include_router(uploads, dependencies=[kit.route_rules(max_body_bytes=10**9)])

if __name__ == "__main__":
    import_module("bench_agent.__main__").main()
