"""`protect` in an app that is not this service."""

import importlib

import fastapi
import httpx
import pytest
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.middleware.base import BaseHTTPMiddleware

from my_service.kit.problems import Problem
from my_service.kit.web import lifetime
from my_service.kit.web.exchange import current_visit, exchange_of
from my_service.kit.web.lifetime import protect


def test_a_fastapi_that_cuts_dependencies_cleanup_is_refused_by_version(monkeypatch):
    monkeypatch.setattr(fastapi, "__version__", "0.141.0")
    with pytest.raises(ImportError, match=r"0\.141\.0.*0\.170"):
        importlib.reload(lifetime)


@pytest.mark.anyio
async def test_middleware_that_gathers_a_cut_body_cannot_send_it_as_a_success():
    app, inner = FastAPI(), FastAPI()
    protect(app)
    app.mount("/inner", inner)

    @inner.middleware("http")
    async def gather(request, call_next):
        response = await call_next(request)
        return Response(b"".join([piece async for piece in response.body_iterator]))

    @inner.get("/report")
    async def report(fails: bool):
        async def rows():
            yield b"first row"
            if fails:
                raise Problem(502, "upstream_error", "the rest is missing")

        return StreamingResponse(rows())

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        assert (await client.get("/inner/report?fails=false")).text == "first row"
        assert (await client.get("/inner/report?fails=true")).status_code == 502


def test_a_message_before_the_reply_is_not_taken_for_its_end():
    class Hinted(Response):
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.debug", "info": {}})
            raise Problem(409, "conflict", "it still gets a reply")

    app = FastAPI()
    protect(app)
    app.get("/")(lambda: Hinted())
    assert TestClient(app).get("/").status_code == 409


def an_existing_app(crashes):
    app = FastAPI()

    @app.middleware("http")
    async def report(request, call_next):
        if request.url.path == "/refused-by-middleware":
            raise HTTPException(403)
        try:
            return await call_next(request)
        except Exception as error:
            crashes.append(type(error))
            raise

    @app.post("/upload")
    async def upload(request: Request):
        return len(await request.body())

    @app.get("/fail/{kind}")
    async def fail(kind: int):
        errors = [HTTPException(404, {"why": "gone"}), KeyError(), httpx.ConnectError("down")]
        raise [*errors, ExceptionGroup("two", [KeyError(), ValueError()])][kind]

    return app


@pytest.mark.parametrize("has_crash_handler", [False, True])
def test_an_existing_apps_replies_and_crash_reports_stay_as_they_were(has_crash_handler, caplog):
    def observe(change):
        app = an_existing_app(crashes := [])
        if has_crash_handler:
            app.add_exception_handler(Exception, lambda *_: Response("sorry", 503))
        change(app)
        client = TestClient(app, raise_server_exceptions=False)
        paths = [f"/fail/{kind}" for kind in (0, 1, 2, 3, "x")]
        paths += ["/missing", "/upload", "/upload/", "/refused-by-middleware", "/openapi.json"]
        replies = [*map(client.get, paths), client.post("/upload", content=b"x" * 20_000_000)]
        for reply in replies:
            reply.headers.pop("x-request-id", None)
        return [(each.status_code, each.headers, each.content) for each in replies], crashes

    assert observe(protect) == observe(lambda app: None)
    assert not caplog.records


def test_a_middleware_class_that_has_no_dispatch_function_still_works():
    class Own(BaseHTTPMiddleware):
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            await self.app(scope, receive, send)

    app = FastAPI()
    app.add_middleware(Own)
    protect(app)
    app.get("/")(lambda: "served")
    assert TestClient(app).get("/").json() == "served"


def test_a_request_to_another_protected_app_does_not_end_this_one():
    outer, inner = FastAPI(), FastAPI()
    inner.get("/")(lambda: None)

    @outer.get("/")
    async def ask_the_other(request: Request):
        transport = httpx.ASGITransport(inner)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            await client.get("/")
        return current_visit() is exchange_of(request.scope)

    for app in (outer, inner):
        protect(app)
    assert TestClient(outer).get("/").json() is True
