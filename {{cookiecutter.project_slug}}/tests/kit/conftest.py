"""Fixtures for your own tests too. Each test that uses `serve` runs on asyncio and on trio.

def test_my_route_gives_up_on_a_slow_source(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    service = serve(call_timeout=0.3)
    assert service.get("/v1/my-route").json()["code"] == "call_timeout"
    assert_released(upstream.calls_to("/news"))
"""

from contextlib import ExitStack

import pytest

from my_service.demo import practice
from my_service.demo.model import PATH, say  # [agent]
from my_service.demo.server import PracticeUpstream

pytest.register_assert_rewrite("tests.kit.support")

from .support.service import Service, detect_blocking_calls  # noqa: E402
from .support.upstream import quick_source  # noqa: E402


# [storage:start]
def pytest_collection_modifyitems(items):
    """DBOS needs asyncio, so only the pattern kit's tests run on trio here."""

    def serves_on_trio(item):
        return "serve" in item.fixturenames and "trio" in item.name

    items[:] = [item for item in items if not serves_on_trio(item)]


# [storage:end]
@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture
def anyio_backend(backend):
    """For `pytest.mark.anyio` tests, which fail if they block the event loop."""
    with detect_blocking_calls():
        yield backend


@pytest.fixture
def upstream():
    """The sources /docs, /news and /wiki answer at once, until a test changes their scripts."""
    server = PracticeUpstream(dict.fromkeys(["/docs", "/news", "/wiki"], quick_source))
    server.scripts[PATH] = lambda call: say(call, "Hello there")  # [agent]
    with server.running():
        yield server


@pytest.fixture
def serve(upstream, backend, tmp_path_factory):
    """Start the service in a process of its own. Keywords are settings: `call_timeout=0.3`.

    Afterwards it must exit 0 on SIGTERM, with no traceback in its log.
    """
    with ExitStack() as stack:

        def start(setup=None, *, env=None, ready=True, **settings):
            defaults = {"port": 0, "backend": backend, "drain_timeout": 1}
            settings = defaults | practice.settings_for(upstream) | settings
            service = Service(settings, env or {}, setup, tmp_path_factory.mktemp("service"))
            stack.enter_context(service)
            if ready:
                service.wait_until_ready()
            return service

        yield start
