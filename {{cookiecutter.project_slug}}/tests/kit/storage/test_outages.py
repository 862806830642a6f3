import logging
import threading
import time
import traceback
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from my_service.demo import model
from my_service.kit.storage.engine import Engine

from ..fixture.routes import router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import wait_for_calls
from ..support.waiting import eventually
from .api import body, connected, finished, new_conversation, scalar, start_run


@contextmanager
def locked(database_url):
    with connected(database_url) as connection:
        lock = "BEGIN IMMEDIATE" if "sqlite" in database_url else "LOCK TABLE conversations"
        connection.execute(sa.text(lock))
        yield


@pytest.fixture
def outage(request, database_url):
    if "sqlite" in database_url:
        return locked(database_url)
    return request.getfixturevalue("postgres").stopped()


def test_an_outage_gives_quick_503s_and_heals(start, upstream, outage):
    go = threading.Event()
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(go.is_set), model.say(call, "kept"))
    service = start(database_timeout=1)
    conversation, run = new_conversation(service), start_run(service)
    wait_for_calls(upstream, 1)
    with outage:
        go.set()
        for path in ("/v1/runs", "/v1/chat"):
            began = time.monotonic()
            response = service.post(path, json=body("Hi", conversation))
            assert (response.status_code, ending(response)) == (503, "unavailable")
            assert time.monotonic() - began < 2
        assert (
            service.get("/v1/search?q=x").status_code == service.get("/readyz").status_code == 200
        )
    eventually(lambda: ending(service.post("/v1/chat", json=body("Hi", conversation))) == "done")
    assert finished(service, run)["text"] == "kept"


def log_as_the_engine_does():
    @router.get("/log")
    def log():
        try:
            raise OSError("the server has gone")
        except OSError:
            logging.getLogger("dbos").warning(f"Exception polling: {traceback.format_exc()}")


def test_the_engines_complaint_is_one_line_that_names_the_cause(serve):
    service = serve(log_as_the_engine_does)
    service.get("/log")
    eventually(lambda: service.lines("Exception polling: OSError: the server has gone"))


def test_a_thousand_cancelled_requests_leave_nothing_behind(start, database_url):
    service = start(database_timeout=1)
    conversation = new_conversation(service)
    request = raw_request("/v1/chat", body("Hi", conversation))
    with locked(database_url):
        for _ in range(20):
            clients = [service.connect(request) for _ in range(50)]
            with service.connect(raw_request("/healthz")) as last:  # It is accepted after them.
                last.recv(12)
            for client in clients:
                client.close()
        eventually(lambda: service.metric("app_requests_in_flight") == 0)
        if "postgres" in database_url:
            mine = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            waiting = f"{mine} AND state <> 'idle' AND query LIKE 'UPDATE conversations%'"
            eventually(lambda: scalar(database_url, waiting) == 0, 5)
            assert scalar(database_url, mine) <= 18  # Two pools of 8, and this test's two.
    assert service.metric("app_requests_total", route="/v1/chat") == 1000
    assert service.metric("app_requests_total", outcome="client_left") > 500
    eventually(lambda: ending(service.post("/v1/chat", json=body("Hi", conversation))) == "done")
    eventually(lambda: service.metric("app_pool_in_use", upstream="database") == 0)
    assert service.process.num_threads() < 60


postgres_only = pytest.mark.parametrize("database_url", ["postgres"], indirect=True)


@postgres_only
def test_a_read_only_spell_is_an_outage_too(start, upstream, postgres):
    go = threading.Event()
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(go.is_set), model.say(call, "kept"))
    service = start()
    run = start_run(service)
    wait_for_calls(upstream, 1)
    with postgres.read_only():
        eventually(lambda: ending(service.post("/v1/conversations")) == "unavailable")
        go.set()
        eventually(lambda: service.log.count("read-only") > 5)
    assert finished(service, run)["text"] == "kept"


def hang_once_inside_a_transaction():
    enqueue = Engine.enqueue

    def hang(*_):
        Engine.enqueue = enqueue
        time.sleep(60)

    Engine.enqueue = hang


@postgres_only
def test_a_frozen_transaction_gives_up_its_locks(start):
    service = start(hang_once_inside_a_transaction, database_timeout=1)
    assert ending(service.post("/v1/runs", json=body("Hi"))) == "unavailable"
    eventually(lambda: service.post("/v1/runs", json=body("Hi")).status_code == 202, 5)
    service.kill()
