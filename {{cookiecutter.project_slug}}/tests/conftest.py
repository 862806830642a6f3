"""Fixtures for your tests. `client` runs the app in this process, and `serve` in a real one."""

import pytest
from fastapi.testclient import TestClient

from my_service import __main__, service
from my_service.agent.tools import Context  # [agent]
from my_service.app import app
from my_service.demo import practice
from my_service.demo.server import PracticeUpstream
from my_service.kit import open_runtime
from my_service.settings import Settings

from .kit.support import fixtures, offline
from .kit.support.upstream import quick_source  # example

backend, environment, serve = fixtures.backend, fixtures.environment, fixtures.serve
no_live_upstreams = offline.no_live_upstreams  # Mock an upstream with respx, or use `upstream`.
pytest_collection_modifyitems = fixtures.pytest_collection_modifyitems  # [storage]


@pytest.fixture
def upstream():
    """A real HTTP server. Change `scripts[path]` to change a reply, and read `calls` afterwards."""
    server = PracticeUpstream(practice.scripts())
    server.scripts |= dict.fromkeys(["/docs", "/news", "/wiki"], quick_source)  # example
    with server.running():
        yield server


@pytest.fixture
def app_settings(upstream):
    return practice.settings_for(upstream)


@pytest.fixture
def client(environment):
    with TestClient(app) as client:
        yield client
    app.dependency_overrides.clear()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def resources(environment):
    """For a test that is marked `pytest.mark.anyio`."""
    async with open_runtime(app, Settings) as runtime:
        yield await service.open_resources(runtime)


# [agent:start]
@pytest.fixture
def context(resources):
    return Context(resources, idempotency_key="a-key")


# [agent:end]
@pytest.fixture
def main():
    """What `serve` runs."""
    return __main__.main
