"""What FastAPI users ordinarily add to the app: rules, middleware, mounts and their own callers."""

from typing import Annotated

import anyio
import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import OAuth2PasswordBearer
from fastapi.testclient import TestClient

from my_service import kit
from my_service.kit import Problem, route_rules

from .fixture import app as app_module
from .support.events import ending

pytestmark = pytest.mark.usefixtures("environment")

KEY = {"authorization": "Bearer key"}
SHOP = {"origin": "https://shop.example", "sec-fetch-site": "cross-site"}
PREFLIGHT = SHOP | {"access-control-request-method": "POST"}


async def seconds_left(request: Request):
    await request.body()
    return round(kit.time_left(), -1)


def test_the_nearest_rule_wins_and_may_raise_a_limit(monkeypatch):
    app, mounted = app_module.create_app(), FastAPI(dependencies=[route_rules(budget=40)])
    outer = APIRouter(prefix="/outer", dependencies=[route_rules(budget=600, max_body_bytes=500)])
    inner = APIRouter(prefix="/inner")

    @inner.post("/own")
    @route_rules(budget=900, public=False)
    async def own(request: Request):
        return await seconds_left(request)

    for router in (app, mounted, outer, inner):
        router.post("/left")(seconds_left)
    outer.include_router(inner, dependencies=[Depends(route_rules(max_body_bytes=5, public=True))])
    app.include_router(outer)
    app.mount("/mounted", mounted)
    app.mount("/files", route_rules(public=True)(PlainTextResponse("a file")))
    monkeypatch.setenv("APP_API_KEYS", "key")
    monkeypatch.setenv("APP_MAX_BODY_BYTES", "50")
    with TestClient(app) as client:
        for path, seconds, max_bytes, without_a_key in [
            ("/left", 120, 50, 401),
            ("/mounted/left", 40, 50, 401),
            ("/outer/left", 600, 500, 401),
            ("/outer/inner/left", 600, 5, 200),
            ("/outer/inner/own", 900, 5, 401),
        ]:
            assert client.post(path, content=b"x" * max_bytes, headers=KEY).json() == seconds
            for body in (b"x" * (max_bytes + 1), iter([b"x" * (max_bytes + 1)])):
                assert client.post(path, content=body, headers=KEY).status_code == 413
            assert client.post(path).status_code == without_a_key
        assert client.get("/files/a").text == "a file"
        assert client.get("/outer/inner/missing").status_code == 401
    with pytest.raises(TypeError, match="dependencies="):
        route_rules(public=True)(outer)


def app_with_middleware(monkeypatch, added):
    def add_middleware(app):
        app.add_middleware(GZipMiddleware, minimum_size=1)
        app.add_middleware(CORSMiddleware, allow_origins=[SHOP["origin"]], allow_methods=["*"])

        @app.middleware("http")
        async def stamp_and_report(request, call_next):
            if request.url.path == "/cached":
                return PlainTextResponse("private")
            try:
                response = await call_next(request)
            except Exception as error:
                crashes.append(type(error))
                raise
            response.headers["x-stamp"] = "1"
            return response

    crashes, protect = [], app_module.protect
    steps = [add_middleware, protect][:: 1 if added == "before" else -1]
    monkeypatch.setattr(
        app_module,
        "protect",
        lambda app, rules: [s(app, rules) if s is protect else s(app) for s in steps],
    )
    app, mounted = app_module.create_app(), FastAPI()
    app.mount("/mounted", mounted)

    @route_rules(budget=0.5, max_body_bytes=5)
    async def act(how: str):
        errors = {"problem": Problem(409, "conflict", ""), "bug": KeyError()}
        if how in errors:
            raise errors[how]
        with kit.call_timeout(0 if how == "timeout" else 9, "a call"):
            await anyio.sleep_forever()

    for each in (app, mounted):
        each.post("/act/{how}")(act)
    return app, crashes


@pytest.mark.parametrize("added", ["before", "after"])
def test_middleware_and_mounts_work_whenever_they_are_added(monkeypatch, added):
    app, crashes = app_with_middleware(monkeypatch, added)
    monkeypatch.setenv("APP_API_KEYS", "key")
    with TestClient(app, raise_server_exceptions=False) as client:
        assert client.options("/act/bug", headers=PREFLIGHT).status_code == 200
        assert client.get("/cached").status_code == 401
        for path, options, code, is_stamped in [
            ("/act/problem", {"headers": SHOP}, "unauthorized", False),
            ("/act/problem", {"content": b"too long"}, "body_too_large", False),
            ("/act/slow", {}, "budget_exceeded", False),
            ("/act/bug", {}, "internal", False),
            ("/act/problem", {}, "conflict", True),
            ("/act/timeout", {}, "call_timeout", True),
            ("/mounted/act/problem", {}, "conflict", True),
            ("/mounted/act/bug", {}, "internal", True),
        ]:
            reply = client.post(path, **{"headers": SHOP | KEY} | options)
            assert (ending(reply), "x-stamp" in reply.headers) == (code, is_stamped)
            assert reply.headers["access-control-allow-origin"] == SHOP["origin"]
    assert crashes == [KeyError]


def test_a_crash_handlers_reply_has_the_requests_id():
    app = app_module.create_app()
    app.get("/crash")(lambda: {}["a bug"])
    app.add_exception_handler(Exception, lambda *_: JSONResponse(kit.request_id.get(), 500))
    with TestClient(app, raise_server_exceptions=False) as client:
        reply = client.get("/crash", headers={"x-request-id": "abc"})
    assert reply.json() == reply.headers["x-request-id"] == "abc"


@pytest.mark.parametrize("origins", ["", "HTTPS://Shop.example:443/, http://localhost:5173"])
def test_another_site_may_link_to_us_and_may_call_only_if_it_is_listed(monkeypatch, origins):
    monkeypatch.setenv("APP_AUTH", "none")
    monkeypatch.setenv("APP_CORS_ORIGINS", origins)
    app = app_module.create_app()
    app.api_route("/paid", methods=["GET", "POST"])(lambda: "thanks")
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    with TestClient(app) as client:
        assert client.get("/paid", headers=link).status_code == 200
        assert client.post("/paid", headers=link).status_code == 403
        assert client.get("/paid", headers=link | {"sec-fetch-dest": "iframe"}).status_code == 403
        assert client.post("/paid", headers={"origin": "https://x.example"}).status_code == 403
        for reply in (
            client.options("/paid", headers=PREFLIGHT),
            client.post("/paid", headers=SHOP),
        ):
            assert reply.status_code == (200 if origins else 403)
            assert ("access-control-allow-origin" in reply.headers) == bool(origins)


def test_identify_can_be_replaced_and_fails_closed(monkeypatch):
    async def by_cookie(connection):
        if "user" not in connection.cookies:
            raise HTTPException(401)
        return connection.cookies["user"] or None

    async def who(caller: kit.Caller):
        return caller

    monkeypatch.setenv("APP_AUTH", "custom")
    with TestClient(app_module.create_app()) as client:  # The owner forgot to replace it.
        assert client.get("/v1/search?q=x").status_code == 401
    monkeypatch.setattr(app_module, "identify", by_cookie)
    app = app_module.create_app()
    app.get("/who")(who)
    with TestClient(app, "http://192.0.2.1", raise_server_exceptions=False) as client:
        assert client.get("/who", headers={"cookie": "user=u1"}).json() == "u1"
        assert ending(client.get("/who")) == "unauthorized"
        assert ending(client.get("/who", headers={"cookie": "user="})) == "internal"
        assert ending(client.get("/who", headers=SHOP | {"cookie": "user=u1"})) == "forbidden"


def test_a_routes_own_security_scheme_stays_in_the_document():
    async def me(token: Annotated[str, Depends(OAuth2PasswordBearer("token"))]):
        pass

    app = app_module.create_app()
    app.get("/me")(me)
    kit.document_keys(app)
    assert set(app.openapi()["components"]["securitySchemes"]) == {"OAuth2PasswordBearer", "bearer"}


@pytest.mark.parametrize(
    ("trusted", "peer", "seen"),
    [
        ("", "10.0.0.1", ["10.0.0.1", "http://api.example/where"]),
        ("10.0.0.0/8", "192.0.2.9", ["192.0.2.9", "http://api.example/where"]),
        ("10.0.0.0/8", "::ffff:10.0.0.1", ["192.0.2.1", "https://shop.example/where"]),
        ("*", "10.0.0.1", ["10.0.0.2", "https://shop.example/where"]),
    ],
)
def test_forwarded_headers_count_only_from_a_trusted_proxy(monkeypatch, trusted, peer, seen):
    async def where(request: Request):
        return request.client.host, str(request.url)

    monkeypatch.setenv("APP_AUTH", "none")
    monkeypatch.setenv("APP_TRUSTED_PROXIES", trusted)
    app = app_module.create_app()
    app.get("/where")(where)
    headers = {"x-forwarded-for": "198.51.100.1, 192.0.2.1:4711, 10.0.0.2"}
    headers |= {"x-forwarded-proto": "https", "x-forwarded-host": "shop.example"}
    with TestClient(app, "http://api.example", client=(peer, 1), headers=headers) as client:
        assert client.get("/where").json() == seen
        location = client.get("/where/", follow_redirects=False).headers["location"]
    assert location == seen[1].removeprefix("http://api.example")


def test_a_forwarded_host_cannot_pass_for_loopback(monkeypatch):
    monkeypatch.setenv("APP_TRUSTED_PROXIES", "127.0.0.1")
    with TestClient(app_module.create_app(), "http://127.0.0.1", client=("127.0.0.1", 1)) as client:
        headers = {"host": "rebound.example", "x-forwarded-host": "localhost"}
        assert client.get("/v1/search?q=x", headers=headers).status_code == 403


def test_nothing_closed_is_reached_through_a_public_path(monkeypatch):
    app = app_module.create_app()
    app.get("/secret")(lambda: "private")
    app.post("/{anything}")(lambda: "private")
    app.put("/hooks/pay/", dependencies=[route_rules(public=True)])(lambda: "thanks")
    app.mount("/files", route_rules(public=True)(PlainTextResponse("a file")))

    @app.middleware("http")
    async def reroute(request, call_next):
        request.scope["path"] = request.scope["path"].replace("/files/up", "")
        return await call_next(request)

    monkeypatch.setenv("APP_API_KEYS", "key")
    with TestClient(app) as client:
        assert client.get("/files/up/secret").status_code == 401
        assert client.get("/files/up/secret", headers=KEY).json() == "private"
        assert client.post("/docs").status_code == client.post("/metrics").status_code == 401
        assert client.head("/docs").status_code == client.put("/hooks/pay").status_code == 200


def test_what_identify_raises_reaches_the_apps_handlers_and_any_origin_gets_no_cookie(monkeypatch):
    async def by_cookie(connection):
        return connection.cookies["user"]

    monkeypatch.setenv("APP_CORS_ORIGINS", "*")
    monkeypatch.setattr(app_module, "identify", by_cookie)
    app = app_module.create_app()
    app.add_exception_handler(KeyError, lambda *_: PlainTextResponse("sign in", 401))
    with TestClient(app) as client:
        assert client.get("/v1/search?q=x").text == "sign in"
        assert (
            ending(client.get("/v1/search?q=x", headers=SHOP | {"cookie": "user=a"})) == "forbidden"
        )
