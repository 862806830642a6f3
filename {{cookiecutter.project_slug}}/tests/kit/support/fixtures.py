"""Fixtures for any app. A conftest supplies three more: `upstream`, `app_settings` and `main`."""

from contextlib import ExitStack

import pytest

from my_service.kit.runtime.environment import as_variables

from .service import Service, developers_variables


# [storage:start]
def pytest_collection_modifyitems(items):
    """DBOS needs asyncio, so only the tests that start no service run on trio here."""

    def serves_on_trio(item):
        return "serve" in item.fixturenames and "trio" in item.name

    items[:] = [item for item in items if not serves_on_trio(item)]


# [storage:end]
@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture
def environment(app_settings, monkeypatch, tmp_path):
    """For an app in this process: the test's settings, and none from your shell or your `.env`."""
    monkeypatch.chdir(tmp_path)
    for name in developers_variables():
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name, value in as_variables(app_settings).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def serve(main, app_settings, backend, tmp_path, tmp_path_factory):
    """Start the service in a process of its own. Keywords are settings: `call_timeout=0.3`.

    Afterwards it must exit 0 on SIGTERM, with no traceback in its log.
    """
    with ExitStack() as stack:

        def start(setup=None, *, env=None, ready=True, **changes):
            given = {"port": 0, "backend": backend, "drain_timeout": 1} | app_settings | changes
            env = {"XDG_STATE_HOME": str(tmp_path)} | (env or {})
            service = Service(main, given, env, setup, tmp_path_factory.mktemp("service"))
            stack.enter_context(service)
            if ready:
                service.wait_until_ready()
            return service

        yield start
