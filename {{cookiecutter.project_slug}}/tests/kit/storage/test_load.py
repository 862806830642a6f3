"""Storage under crowds of readers and runs, and on a full disk."""

import resource
import threading
import time
from contextlib import ExitStack

import psutil

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.storage.database import Database
from my_service.kit.storage.dependencies import Store
from my_service.kit.storage.runner import Runner

from ..agent.refunds import say_ok
from ..fixture.routes import router
from ..support.service import raw_request
from ..support.upstream import wait_for_calls
from ..support.waiting import eventually
from .api import body, finished, messages, new_conversation, scalar, start_run


def count_transactions():
    run, counted = Database.run, []

    async def counting(self, fn, *arguments):
        counted.append(fn)
        return await run(self, fn, *arguments)

    Database.run = counting
    router.get("/transactions")(lambda: len(counted))


def test_a_crowd_of_readers_shares_one_poll_on_another_replica(start, upstream):
    go = []
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(lambda: go), say_ok(call))
    run = start_run(start())
    wait_for_calls(upstream, 1)
    service = start(count_transactions, heartbeat=60, database_timeout=20)
    with ExitStack() as held:
        request = raw_request(f"{run}/events")
        readers = [held.enter_context(service.connect(request)) for _ in range(300)]
        eventually(lambda: service.get("/transactions").json() > 300)
        time.sleep(0.3)
        before = service.get("/transactions").json()
        time.sleep(0.5)
        go.append(True)
        for reader in readers:
            eventually(lambda reader=reader: b"event: done" in reader.recv(4096))
        assert service.get("/transactions").json() - before < 150
    assert service.get(f"{run}/events", headers={"last-event-id": "2"}).status_code == 204


def keep_requests_connections_busy():
    go = threading.Event()

    @router.get("/slow")
    async def slow(store: Store):
        # The queue must outlast the drill, and PostgreSQL takes eight at a time.
        seconds = 0.15 if store.settings.database_url.startswith("sqlite") else 0.5
        await store.database.run(lambda connection: time.sleep(seconds))

    @router.get("/blocking")
    def blocking():
        go.wait(30)

    @router.get("/go")
    async def release():
        go.set()


def test_requests_cannot_starve_the_heartbeat_or_a_run(start, database_url, upstream):
    upstream.scripts[model.PATH] = lambda call: (call.pause(0.3), say_ok(call))
    service = start(keep_requests_connections_busy, database_timeout=60, replica_timeout=1)
    start_run(service)
    with ExitStack() as held:
        for path in ["/blocking"] * 50 + ["/slow"] * 850:
            held.enter_context(service.connect(raw_request(path)))
        beats = scalar(database_url, "SELECT beats FROM replicas")
        eventually(lambda: scalar(database_url, "SELECT status FROM runs") == "succeeded", 8)
        eventually(lambda: scalar(database_url, "SELECT beats FROM replicas") > beats + 1, 6)
        service.get("/go")
        assert service.metric("app_requests_in_flight") > 100


def test_a_caller_that_fills_the_queue_leaves_others_served(start, upstream):
    upstream.scripts[model.PATH] = lambda call: (Call.hang if b"Hang" in call.body else say_ok)(
        call
    )
    service = start(api_keys="greedy,other", max_runs=20, run_concurrency=4)
    greedy, other = ({"headers": {"authorization": f"Bearer {k}"}} for k in ("greedy", "other"))
    statuses = [
        service.post("/v1/runs", json=body("Hang"), **greedy).status_code for _ in range(20)
    ]
    assert statuses == [202] * 18 + [503] * 2
    for _ in range(2):
        run = start_run(service, **other)
        eventually(lambda run=run: service.get(run, **other).json()["status"] == "succeeded")


def test_callers_take_turns_in_the_queue_and_each_keeps_its_order(start, upstream):
    go, order = [], []

    def script(call):
        order.append(call.json["messages"][-1]["content"])
        call.wait_for(lambda: go)
        if order[1] == call.json["messages"][-1]["content"]:
            call.hang()  # It has the spare slot.
        say_ok(call)

    upstream.scripts[model.PATH] = script
    service = start(api_keys="a,b", run_concurrency=1)
    for count, name in enumerate(["a0", "b0", "a1", "a2", "a3", "a4", "a5", "b1", "b2"], 1):
        start_run(service, name, headers={"authorization": f"Bearer {name[0]}"})
        wait_for_calls(upstream, min(count, 2))
    go.append(True)
    eventually(lambda: len(order) == 9)
    assert order == ["a0", "b0", "a1", "a2", "b1", "a3", "b2", "a4", "a5"]


def test_runs_with_huge_answers_take_turns_and_leave_room_for_others(serve, upstream):
    def script(call):
        model.begin(call)
        if b"Flood" in call.body:
            call.wait_for(lambda: len(upstream.calls) >= 32)
            call.write(flood)
        call.write(model.delta(content="ok"))
        model.finish(call)

    flood, upstream.scripts[model.PATH] = model.delta(content="x" * 8_000_000), script
    service = serve(api_keys="greedy,other", env={"ALLOW_BLOCKING_CALLS": "1"})
    service.expect_traceback = True  # A starved machine may log a stall.
    greedy, other = ({"headers": {"authorization": f"Bearer {k}"}} for k in ("greedy", "other"))
    for _ in range(32):
        start_run(service, "Flood", **greedy)
    peak, deadline = 0, time.monotonic() + 100
    while len(service.lines("run")) < 32:
        assert time.monotonic() < deadline, "the runs are waiting for each other"
        assert service.post("/v1/chat", json=body("x" * 100_000), **other).status_code == 200
        peak = max(peak, service.process.memory_info().rss)
        time.sleep(0.05)
    print("peak", peak)
    assert {line["outcome"] for line in service.lines("run")} == {"done"}
    assert peak < 600_000_000


def test_large_runs_wait_for_memory(serve, upstream, tmp_path):
    go = []
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(lambda: go), say_ok(call))
    small = serve(run_concurrency=1, database_url=(url := f"sqlite:///{tmp_path}/runs.db"))
    runs = [start_run(small, "x" * 1_000_000) for _ in range(5)]
    small.signal()
    assert small.wait() == 0
    upstream.calls.clear()
    service = serve(max_held_bytes=20_000_000, database_url=url)
    wait_for_calls(upstream, 2)
    time.sleep(1.2)
    assert len(upstream.calls) == 2
    go.append(True)
    assert {finished(service, run)["status"] for run in runs} == {"succeeded"}


def test_runs_wait_while_the_disk_is_full_and_then_finish(serve, upstream):
    go = []
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(lambda: go), say_ok(call))
    service = serve(run_concurrency=8)
    runs = [start_run(service) for _ in range(24)]
    wait_for_calls(upstream, 8)
    # No file may be written past its first byte, which is a full disk to SQLite.
    service.process.rlimit(psutil.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    go.append(True)
    assert service.post("/v1/runs", json=body("Hi")).json()["code"] == "unavailable"
    time.sleep(2)
    service.process.rlimit(psutil.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert [finished(service, run)["text"] for run in runs] == ["ok"] * 24


def fail_the_first_workflow():
    execute = Runner.execute

    async def fail_once(self, workflow):
        if "." not in workflow:
            raise OSError("as when DBOS cannot record its start")
        await execute(self, workflow)

    Runner.execute = fail_once


def test_a_run_outlives_a_workflow_that_failed_and_retention_forgets_it(
    start, database_url, upstream
):
    upstream.scripts[model.PATH] = say_ok
    service = start(fail_the_first_workflow)
    conversation = new_conversation(service)
    run = start_run(service, "Old", conversation)
    assert finished(service, run)["text"] == "ok"
    upstream.scripts[model.PATH] = Call.hang
    unfinished = start_run(service)

    service = start(run_retention=0.01)
    eventually(lambda: service.get(run).status_code == 404)
    assert scalar(database_url, "SELECT count(*) FROM run_events") == 0
    assert (service.get(unfinished).status_code, len(messages(service, conversation))) == (200, 2)


def test_readers_that_have_caught_up_hold_nothing_and_values_count_as_size(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: (
        model.begin(call),
        call.write(model.delta(content="x" * 100_000)),
        call.hang(),
    )
    service = serve()
    with service.stream("GET", f"{start_run(service)}/events") as reader:
        lines = reader.iter_lines()
        assert any(len(line) > 100_000 for line in lines)
        with_a_reader = service.metric("app_held_bytes")
    eventually(lambda: service.metric("app_requests_in_flight") == 0)
    assert service.metric("app_held_bytes") == with_a_reader

    conversation = new_conversation(service)
    tiny = {"messages": [{"role": "user", "content": ""}] * 66_000, "conversation_id": conversation}
    upstream.scripts[model.PATH] = say_ok
    assert [service.post("/v1/chat", json=tiny).status_code for _ in range(2)] == [200, 413]
