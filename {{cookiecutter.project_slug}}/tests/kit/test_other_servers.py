"""The app in a test client and on uvicorn, where `serve` is not there to help."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx
import pytest
from fastapi import HTTPException, WebSocket, WebSocketDisconnect
from fastapi.testclient import TestClient

from my_service.demo.server import Call
from my_service.kit import Event, EventStream

from .fixture import app as app_module
from .fixture.routes import get_sources
from .support.events import ending
from .support.opening import crashing_resource, opening_too
from .support.service import raw_request
from .support.upstream import assert_released, wait_for_calls
from .support.waiting import eventually

pytestmark = pytest.mark.usefixtures("environment")


@pytest.fixture
def app():
    app = app_module.create_app()

    @app.get("/crash")
    async def crash(streaming: bool = False):
        async def produce(emit):
            await emit(Event("first", 1))
            await anyio.sleep(0.05)
            raise KeyError("a bug")

        return EventStream(produce) if streaming else {}["a bug"]

    @app.get("/missing")
    async def missing():
        async def find():
            raise HTTPException(404)

        async with anyio.create_task_group() as group:
            group.start_soon(find)

    return app


def test_a_test_client_needs_nothing_special_and_can_start_the_app_again(app):
    with TestClient(app) as client:
        assert len(client.get("/v1/search?q=x").json()["results"]) == 3
        assert ending(client.get("/v1/search/stream?q=x")) == "done"
        assert ending(client.get("/missing")) == "not_found"
    app.dependency_overrides[get_sources] = lambda: {}
    with TestClient(app) as client:
        assert client.get("/v1/search?q=x").json()["results"] == {}


@pytest.mark.parametrize("path", ["/crash", "/crash?streaming=true"])
def test_a_crash_is_raised_into_the_test(app, path):
    with TestClient(app) as client, pytest.raises(KeyError, match="a bug"):
        client.get(path)
    with TestClient(app, raise_server_exceptions=False) as client:
        assert ending(client.get(path)) == "internal"


def test_without_its_lifespan_the_app_serves_nothing_and_says_why(app):
    with pytest.raises(RuntimeError, match=r"with TestClient\(app\)"):
        TestClient(app).get("/healthz")


def test_a_crashed_background_task_fails_the_probes(app, monkeypatch):
    async def crash():
        raise KeyError("a bug")

    start = opening_too(lambda runtime: runtime.start("job", crash))
    monkeypatch.setattr(app_module, "open_resources", start)
    with TestClient(app) as client:
        eventually(lambda: client.get("/healthz").status_code == 503)
        assert client.get("/readyz").status_code == 503


@pytest.mark.parametrize(("address", "status"), [("127.0.0.1", 200), ("192.0.2.1", 403)])
def test_without_keys_a_public_address_is_refused_whatever_the_host_header(app, address, status):
    with TestClient(app, base_url=f"http://{address}") as client:
        assert client.get("/v1/search?q=x", headers={"host": "localhost"}).status_code == status


def test_a_websocket_needs_a_key_too_and_a_prefix_does_not_hide_the_probes(app, monkeypatch):
    @app.websocket("/socket")
    async def greet(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("private")
        await websocket.close()

    monkeypatch.setenv("APP_API_KEYS", "key")
    with TestClient(app, root_path="/api") as client:
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/api/socket"):
            pass
        with client.websocket_connect("/api/socket", headers={"authorization": "Bearer key"}) as ws:
            assert ws.receive_text() == "private"
        assert client.get("/api/healthz").status_code == 200
        assert client.get("/api/v1/search?q=x").status_code == 401


def test_httpxs_own_transport_works_inside_the_lifespan(app):
    async def main():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with app.router.lifespan_context(app), client:
            return await client.get("/v1/search?q=x")

    assert len(anyio.run(main).json()["results"]) == 3


def test_once_a_resources_own_task_has_failed_nothing_more_is_served(app, monkeypatch):
    crash = threading.Event()
    start = opening_too(lambda runtime: runtime.enter(crashing_resource(crash.is_set)))
    monkeypatch.setattr(app_module, "open_resources", start)
    replies = []
    with pytest.raises(RuntimeError, match="boom"), TestClient(app) as client:
        crash.set()
        eventually(lambda: client.get("/healthz").status_code == 503)
        replies.append(ending(client.get("/v1/search?q=x")))
    assert replies == ["shutting_down"]


@contextmanager
def uvicorn(**variables):
    command = [sys.executable, "-m", "uvicorn", "--factory", f"{app_module.__name__}:create_app"]
    command += ["--app-dir", Path(__file__).parents[2]]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command += ["--fd", str(listener.fileno())]
        env = os.environ | variables
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process:
            try:
                yield process, listener.getsockname()
            finally:
                process.kill()


def test_budgets_disconnects_and_streams_hold_on_uvicorn(upstream, capfd):
    upstream.scripts["/news"] = Call.hang
    with uvicorn(APP_REQUEST_BUDGET="2") as (process, (host, port)):
        reply = httpx.get(f"http://{host}:{port}/v1/search/stream?q=x", timeout=60)
        assert (reply.text.count("event: result"), ending(reply)) == (2, "budget_exceeded")
        with socket.create_connection((host, port)) as client:
            client.sendall(raw_request("/v1/search?q=x"))
            wait_for_calls(upstream, 2, "/news")
        assert_released(upstream.calls_to("/news"))
        process.terminate()
        process.wait(15)
    log = capfd.readouterr().err
    assert '"outcome":"client_left"' in log
    assert "Application shutdown complete" in log
    assert "Traceback" not in log
