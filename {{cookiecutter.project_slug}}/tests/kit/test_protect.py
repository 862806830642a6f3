"""`protect` in an app that is not this service."""

import importlib

import fastapi
import httpx
import pytest
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse  # noqa: TID251
from fastapi.testclient import TestClient

from my_service.kit import web
from my_service.kit.problems import Problem
from my_service.kit.web.lifetime import protect


def test_a_fastapi_that_cuts_dependencies_cleanup_is_refused_by_version(monkeypatch):
    monkeypatch.setattr(fastapi, "__version__", "0.141.0")
    with pytest.raises(ImportError, match=r"0\.141\.0.*0\.170"):
        importlib.reload(web)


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
        assert (await client.get("/inner/report?fails=true")).status_code == 500


def test_a_message_before_the_reply_is_not_taken_for_its_end():
    class Hinted(Response):
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.debug", "info": {}})
            raise Problem(409, "conflict", "it still gets a reply")

    app = FastAPI()
    protect(app)
    app.get("/")(lambda: Hinted())
    assert TestClient(app).get("/").status_code == 409
