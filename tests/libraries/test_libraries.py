"""Real libraries against each way of being stopped, as their servers see it."""

import socket
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from ..support import eventually, generate, install, logged, running
from .servers import LIBRARIES, ON_POSTGRES, Servers

pytestmark = pytest.mark.xdist_group("libraries")

PACKAGES = [
    *("aiohttp>=3.14.5", "asyncpg>=0.32.0", "grpcio>=1.86.1", "langgraph>=1.3.6", "redis>=8.2.1"),
    *("nats-py>=2.17.0", "psycopg[binary,pool]>=3.3.11", "sqlalchemy[asyncio]>=2.1.10", "uvicorn"),
]
REQUESTS = 20
SECONDS = 3
# asyncpg's pools have 5 connections, and the other requests queue. The graph has two branches.
BUSY = dict.fromkeys(LIBRARIES, REQUESTS)
BUSY |= {"sqlalchemy_asyncpg": 5, "asyncpg_pool": 5, "langgraph": 2 * REQUESTS}
WHEN_THE_CLIENT_LEAVES = ["wait", "producer", "generator", "event_source"]
# Each of these ends by itself after SECONDS, with this in its reply.
AT_A_DEADLINE = {
    "budget": b"budget_exceeded",
    "timeout": b"caught",
    "sibling": b"a sibling failed",
    "long_generator": b"first",
    "websocket": b"budget_exceeded",
    "background": b"null",
    "tool": b"timed_out",
}
UPGRADE = (
    "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
    "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


@pytest.fixture(scope="module")
def servers():
    with Servers() as servers:
        servers.start()
        yield servers


@pytest.fixture(scope="module")
def python(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    return install(folder / "venv", generate(folder / "out"), *PACKAGES) / "python"


@pytest.fixture
def start(servers, python, tmp_path):
    def start(host, middleware=False, **more):
        servers.reset()
        env = servers.env | {"HOST": host, "MIDDLEWARE": "1" * middleware, "SECONDS": str(SECONDS)}
        env |= {"APP_MODEL_URL": servers.env["HTTP_URL"], "APP_MODEL_NAME": "unused"}
        env |= {"APP_DRAIN_TIMEOUT": "0.1", "NO_PROXY": "*", "no_proxy": "*"} | more
        return running(python, Path(__file__).with_name("app.py"), cwd=tmp_path, env=env)

    return start


@contextmanager
def clients(servers, url, route, busy=BUSY):
    """They all hold something when the block starts, and all leave when it ends."""
    address, more = urlsplit(url), UPGRADE if route == "websocket" else ""
    servers.refill_the_queue()
    with ExitStack() as stack:
        connections = []
        for name in [*busy] * REQUESTS:
            connection = socket.create_connection((address.hostname, address.port), 30)
            connections.append(stack.enter_context(connection))
            connection.sendall(
                f"GET /{route}/{name} HTTP/1.1\r\nhost: localhost\r\n{more}\r\n".encode()
            )
        assert settled(servers, busy) == busy, route
        yield connections


def settled(servers, expected, seconds=10):
    deadline = time.monotonic() + seconds
    while (held := servers.held()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    return held


def wait_for(words, connections):
    for connection in connections:
        received = b""
        while words not in received:
            received += (piece := connection.recv(65536))
            assert piece, received


def assert_nothing_is_left(servers, way):
    assert (settled(servers, {}), servers.unanswered_messages()) == ({}, 0), way


@pytest.mark.parametrize(
    ("host", "middleware"), [("serve", False), ("serve", True), ("protect", True)]
)
def test_no_library_leaves_anything_however_it_is_stopped(
    host, middleware, start, servers, tmp_path
):
    with start(host, middleware) as (process, url):
        for route in WHEN_THE_CLIENT_LEAVES:
            with clients(servers, url, route):
                assert httpx.get(f"{url}/tasks").json() > 0
            assert_nothing_is_left(servers, route)
        for route, words in AT_A_DEADLINE.items():
            if route != "tool" or host == "serve":
                with clients(servers, url, route) as connections:
                    wait_for(words, connections)
                    assert_nothing_is_left(servers, route)
        eventually(lambda: httpx.get(f"{url}/tasks").json() == 0, 5)
        if host == "serve":
            with clients(servers, url, "wait") as connections:
                process.terminate()
                wait_for(b"shutting_down", connections)
            assert process.wait(10) == 0
            assert_nothing_is_left(servers, "SIGTERM")
    assert '"outcome":"internal"' not in logged(tmp_path)
    assert "Exception in ASGI application" not in logged(tmp_path)


def test_requests_that_queue_for_psycopg_leave_nothing_if_postgres_looks_for_hang_ups(
    start, servers
):
    busy = dict.fromkeys(ON_POSTGRES, 5)
    with start("serve", PGOPTIONS="-c client_connection_check_interval=1s") as (_, url):
        with clients(servers, url, "budget", busy) as connections:
            wait_for(b"budget_exceeded", connections)
        assert_nothing_is_left(servers, "budget")


def test_on_plain_fastapi_it_all_runs_on_after_its_clients_have_left(start, servers):
    with start("plain") as (_, url):
        with clients(servers, url, "wait"):
            pass
        assert settled(servers, {}, 2) == BUSY


def test_a_plain_anyio_scope_leaves_queries_and_locks(start, servers, record_property):
    """So the drills can tell cleanup that ran from cleanup that was cancelled."""
    with start("plain") as (_, url), clients(servers, url, "anyio") as connections:
        wait_for(b"HTTP/1.1", connections)
        left = settled(servers, {}, 2)
    record_property("left by a plain anyio scope", left)
    leaking = {
        "sqlalchemy_asyncpg",
        "sqlalchemy_psycopg",
        "psycopg_pool",
        "redis_lock",
        "langgraph",
    }
    assert leaking <= left.keys()
