import pytest

from my_service.demo.model import PATH, say  # [agent]
from my_service.demo.server import PracticeUpstream

from .fixture import app
from .support.fixtures import (  # noqa: F401
    backend,
    environment,
    pytest_collection_modifyitems,  # [storage]
    serve,
)
from .support.service import detect_blocking_calls
from .support.upstream import quick_source

SOURCES = ("docs", "news", "wiki")


@pytest.fixture
def no_live_upstreams():
    """These tests are about the real transport. They call only servers that they have started."""


@pytest.fixture
def anyio_backend(backend):  # noqa: F811
    """For `pytest.mark.anyio` tests, which fail if they block the event loop."""
    with detect_blocking_calls():
        yield backend


@pytest.fixture
def upstream():
    """The sources answer at once, until a test changes their scripts."""
    server = PracticeUpstream({f"/{name}": quick_source for name in SOURCES})
    server.scripts[PATH] = lambda call: say(call, "Hello there")  # [agent]
    with server.running():
        yield server


@pytest.fixture
def app_settings(upstream):
    return {
        "sources": {name: f"{upstream.url}/{name}" for name in SOURCES},
        "model_url": f"{upstream.url}/v1",  # [agent]
        "model_name": "scripted",  # [agent]
    }


@pytest.fixture
def main():
    return app.main
