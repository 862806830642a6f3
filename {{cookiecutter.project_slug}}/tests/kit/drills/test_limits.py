"""Bodies' structure, the account of memory, callers' shares, and crowds of connections."""

import json
import resource
import signal
import time
from contextlib import ExitStack
from typing import Annotated, Any

import anyio
import pytest
from fastapi import Body
from hypothesis import given, settings, strategies

from my_service.demo.server import Call
from my_service.kit import Problem, call_timeout, fan_out
from my_service.kit.concurrency.deadlines import paused_call_timeouts
from my_service.kit.concurrency.memory import Account, Memory, wait_to_hold
from my_service.kit.runtime.environment import read_environment
from my_service.kit.web.shape import Shape

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import wait_for_calls
from ..support.waiting import eventually, takes

MB = 1_000_000
JSON = {"content-type": "application/json"}


def add_routes():
    @router.post("/keep")
    async def keep(sources: Sources, body: Annotated[Any, Body()], source: str = "docs"):
        return await sources[source].get_json()

    @router.get("/pages")
    async def pages(sources: Sources, count: int):
        return sum([len(await sources["wiki"].get_json()) for _ in range(count)])

    @router.get("/busy")
    async def busy():
        until = time.monotonic() + 0.7
        while time.monotonic() < until:
            pass


def values_in(value):
    """Each element, and each container that is empty."""
    if not isinstance(value, list | dict):
        return 0
    inner = list(value.values() if isinstance(value, dict) else value)
    return max(1, len(inner)) + sum(map(values_in, inner))


TEXT = strategies.text('\\"[]{},a')


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    strategies.recursive(TEXT, lambda v: strategies.lists(v) | strategies.dictionaries(TEXT, v)),
    strategies.integers(1, 9),
)
def test_values_are_counted_outside_strings_however_the_body_is_split(value, step):
    data, shape = json.dumps(value).encode(), Shape(10**6)
    for start in range(0, len(data), step):
        shape.feed(data[start : start + step])
    assert shape.values == values_in(value)


def test_the_limit_on_nesting_is_exact_in_any_encoding():
    Shape(10**6).feed(b"[" * 128 + b"]" * 127 + b",[]" * 200 + b"]")
    for data in (b"[" * 129, ('["\u2200",' + "[" * 128).encode("utf-16")):
        with pytest.raises(Problem, match="nested more than 128 deep"):
            Shape(10**6).feed(data)


def test_a_body_with_too_much_structure_is_refused_before_it_is_parsed(serve, upstream):
    service = serve(add_routes)
    for data, words in [(b"[" + b"[]," * 2_700_000, "200000 values"), (b"[" * 1000, "128 deep")]:
        with takes(0):
            reply = service.post("/keep", content=data, headers=JSON)
        assert (reply.status_code, words in reply.json()["detail"]) == (413, True)
    assert service.post("/keep", json="[" * 8_000_000).status_code == 200
    assert len(upstream.calls) == 1


def test_bodies_and_replies_count_towards_one_limit(serve, upstream):
    go = []
    upstream.scripts["/news"] = lambda call: (call.wait_for(lambda: go), call.reply({}))
    upstream.scripts["/wiki"] = lambda call: call.reply("x" * 1_000_000)
    service, large = serve(add_routes, max_held_bytes=14_000_000), "x" * 1_000_000
    assert service.get("/pages?count=5").json() == 5_000_000
    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(service.connect(raw_request("/keep?source=news", large)))
        wait_for_calls(upstream, 2, "/news")
        assert service.metric("app_held_bytes") > 12_000_000
        for refused in (service.post("/keep", json=large), service.get("/pages?count=1")):
            assert (ending(refused), refused.headers["retry-after"]) == ("overloaded", "1")
        # A small request is still served, and a write is not stopped half-way.
        assert service.post("/keep?source=wiki", json="small").json() == large
        go.append(True)
    eventually(lambda: service.metric("app_held_bytes") == 0)
    assert service.post("/keep", json=large * 7).status_code == 200


def test_a_caller_that_takes_all_it_can_leaves_room_for_others(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    service = serve(add_routes, max_requests=20, api_keys="greedy,other")
    greedy = raw_request("/v1/search?q=x", authorization="Bearer greedy")
    with ExitStack() as held:
        for _ in range(25):
            held.enter_context(service.connect(greedy))
        eventually(lambda: len(service.lines("request")) == 7)
        assert service.metric("app_requests_in_flight") == 18
        other = {"authorization": "Bearer other"}
        assert service.post("/keep", json="small", headers=other).status_code == 200


def test_a_caller_that_takes_all_the_memory_it_can_leaves_room_for_the_largest_body(
    serve, upstream
):
    upstream.scripts["/news"] = Call.hang
    service = serve(add_routes, api_keys="greedy,other")
    greedy = raw_request("/keep?source=news", "x" * 1_000_000, authorization="Bearer greedy")
    with ExitStack() as held:
        for count in range(1, 41):
            held.enter_context(service.connect(greedy))
            eventually(lambda n=count: len(upstream.calls) + len(service.lines("request")) == n)
        assert len(upstream.calls) == 35
        other, largest = {"authorization": "Bearer other"}, ["x" * 8_000] * 1000
        assert service.post("/keep", json=largest, headers=other).status_code == 200


@pytest.mark.anyio
async def test_writes_wait_for_room_and_one_at_a_time_goes_on_without():
    async def write():
        with Account(shared, "", bool) as account, call_timeout(0.2, "the reply"):
            await wait_to_hold(MB)
            await anyio.sleep(0.01)
            await wait_to_hold(2 * MB, "more")
            with account.part(may_refuse=False):
                await wait_to_hold(2 * MB)
                inside.append(account)
                crowds.append((len(inside), shared.used))
                with paused_call_timeouts():
                    await anyio.sleep(0.1)
                inside.remove(account)

    shared, inside, crowds = Memory(6 * MB, "memory"), [], []
    with anyio.fail_after(10):
        await fan_out(lambda _: write(), range(6), limit=6)
    assert (crowds[0], len(crowds)) == ((1, 6 * MB), 6)
    assert max(used for _, used in crowds) == 6 * MB
    assert max(count for count, _ in crowds) <= 2
    assert (shared.used, shared.overdrawn) == (0, [])


@pytest.mark.anyio
async def test_work_that_went_on_without_room_and_then_idles_holds_nobody_up():
    async def write(_):
        with Account(shared, "other", bool):
            await wait_to_hold(10 * MB)
            await anyio.sleep(0.01)
            await wait_to_hold(20 * MB)

    shared = Memory(100 * MB, "memory")
    with Account(shared, "a session", bool) as idle:
        shared.add("a crowd", 100 * MB)
        await wait_to_hold(MB)
        shared.add("a crowd", -100 * MB)
        assert shared.overdrawn == [idle]
        with anyio.fail_after(10):
            await fan_out(write, range(10), limit=10)


def with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))


def test_connections_that_send_nothing_are_capped_logged_and_closed_early(serve):
    service = serve(with_few_descriptors, send_timeout=1.5)
    with ExitStack() as held:
        silent = []
        for _ in range(15):
            silent += [held.enter_context(service.connect()) for _ in range(20)]
            with service.connect(raw_request("/healthz")) as newcomer:
                assert newcomer.recv(12) == b"HTTP/1.1 200"
        assert service.process.num_fds() < 150
        assert len(service.lines("too many idle connections: closing the oldest")) == 1
        silent[-1].settimeout(4)
        assert silent[-1].recv(1) == b""
    assert service.get("/v1/search?q=x").status_code == 200


def add_routes_as_if_in_a_terminal():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    add_routes()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_clients_in_the_accept_queue_at_a_signal_get_a_reply(serve, number):
    service = serve(
        add_routes_as_if_in_a_terminal, env={"ALLOW_BLOCKING_CALLS": "1"}, drain_timeout=20
    )
    service.expect_traceback = True  # Of the stall.
    with ExitStack() as held:
        clients = [held.enter_context(service.connect(raw_request("/busy")))]
        time.sleep(0.1)
        clients += [held.enter_context(service.connect(raw_request("/docs"))) for _ in range(300)]
        service.signal(number)
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
    assert service.wait() == 0


def test_the_platforms_port_is_used_unless_ours_is_set(monkeypatch, tmp_path):
    monkeypatch.setenv("PORT", "8080")
    monkeypatch.delenv("APP_PORT", raising=False)
    assert read_environment(tmp_path / ".env")["APP_PORT"] == "8080"
    monkeypatch.setenv("APP_PORT", "9000")
    assert read_environment(tmp_path / ".env")["APP_PORT"] == "9000"


def test_at_the_cap_a_client_that_has_just_come_is_not_the_one_to_go(serve):
    service = serve(with_few_descriptors)
    with ExitStack() as held:
        for _ in range(60):
            held.enter_context(service.connect(raw_request("/healthz"))).recv(4096)
        fresh = [held.enter_context(service.connect()) for _ in range(10)]
        time.sleep(0.05)
        for client in fresh:
            client.sendall(raw_request("/healthz"))
        assert {client.recv(12) for client in fresh} == {b"HTTP/1.1 200"}
