"""Each test that uses `start` runs on SQLite and on a real PostgreSQL."""

import pytest

from .postgres import Postgres, find_programs


@pytest.fixture
def backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'data.db'}"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def start(database_url, serve):
    """Start a replica. All of a test's replicas share one database."""
    return lambda *setup, **settings: serve(*setup, database_url=database_url, **settings)
