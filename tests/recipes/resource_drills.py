"""Copied into a generated project that has the upstream, database pool and audit recipes."""

import psycopg
import pytest
from acme_agent.demo import practice
from acme_agent.demo.server import Call

from .kit.support.service import raw_request
from .kit.support.waiting import eventually
from .postgres import Postgres, find_programs

pytestmark = pytest.mark.skipif(find_programs() is None, reason="PostgreSQL is not installed")
ENV = {"ALLOW_BLOCKING_CALLS": "1"}


@pytest.fixture
def backend():
    return "asyncio"


@pytest.fixture(scope="module")
def database():
    with Postgres() as server:
        yield server.create_database()


@pytest.fixture
def app_settings(upstream, database):
    return practice.settings_for(upstream) | {"postgres_url": database}


def test_the_upstream_has_its_own_key_and_timeout(serve, upstream):
    upstream.scripts["/payments"] = Call.hang
    reply = serve(env=ENV, payments_timeout=0.5).post("/v1/charges?cents=5").json()
    assert reply["detail"] == "payments timed out after 0.5 s"
    assert upstream.calls[0].headers["authorization"] == "Bearer practice"


def test_a_query_stops_with_its_request_and_the_pool_stays_whole(serve, database):
    service = serve(env=ENV)
    with psycopg.connect(database, autocommit=True) as watcher:

        def sleeping():
            query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
            return watcher.execute(query).fetchone()[0]

        for _ in range(12):
            with service.connect(raw_request("/v1/slow-query?seconds=60")):
                eventually(sleeping)
            eventually(lambda: sleeping() == 0)
    assert service.get("/v1/slow-query?seconds=60").json()["code"] == "call_timeout"
    assert service.get("/v1/slow-query?seconds=0").json() == 1


def test_a_database_that_is_not_there_stops_the_start(serve):
    service = serve(env=ENV, ready=False, postgres_url="postgresql://me:hunter2@127.0.0.1:1/a")
    assert service.wait(30) == 2
    assert "cannot start: service.py, line " in service.log.splitlines()[-1]
    assert "hunter2" not in service.log


def test_each_request_is_audited_and_still_logged(serve, upstream):
    upstream.scripts["/audit"] = lambda call: call.reply(b"")
    service = serve(env=ENV, audit_url=f"{upstream.url}/audit")
    service.get("/v1/search?q=x", headers={"x-request-id": "abc"})
    [call] = eventually(lambda: upstream.calls_to("/audit"))
    assert (call.json["outcome"], call.headers["x-request-id"]) == ("done", "abc")
    eventually(lambda: service.lines("request"))
