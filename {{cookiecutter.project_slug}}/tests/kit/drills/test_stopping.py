"""What a deadline does to the work that it cuts: threads, generators and dependencies."""

import logging
import time
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import anyio
import httpx
import pytest
from fastapi import BackgroundTasks, Depends, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel
from websockets.sync.client import connect

from my_service import kit

from ..fixture import app as app_module
from ..fixture.routes import router
from ..support.events import ending
from ..support.opening import opening_too
from ..support.service import raw_request
from ..support.waiting import eventually, takes

log = logging.getLogger(__name__)

needs_a_grace = pytest.mark.parametrize("backend", ["asyncio"])


def note(text):
    log.warning("step", extra={"text": text})


def steps(service):
    return [line["text"] for line in service.lines("step")]


async def transaction():
    try:
        yield
    except BaseException:
        note("rolled back")
        raise
    await anyio.sleep(0.01)
    note("committed")


async def inner_transaction(_: Annotated[None, Depends(transaction)]):
    yield
    await anyio.sleep(0.01)


async def never_closes(_: Annotated[None, Depends(transaction)]):
    try:
        yield
    finally:
        await anyio.sleep_forever()


async def slow_cleanup(name):
    try:
        note("waiting")
        await anyio.sleep_forever()
    finally:
        await anyio.sleep(0.05)
        note(f"{name} cleaned up")


class Rows(BaseModel):
    rows: list


def add_routes(behind_middleware=False):
    @router.get("/thread", dependencies=[Depends(transaction)])
    def thread():
        note(round(kit.time_left()))
        time.sleep(3)
        note(kit.time_left())

    @router.get("/done")
    async def done():
        async def generate():
            try:
                yield "half an answer"
                await anyio.sleep_forever()
            finally:
                yield "[DONE]"

        return StreamingResponse(generate())

    @router.post("/order", dependencies=[Depends(inner_transaction)])
    async def order(tasks: BackgroundTasks):
        tasks.add_task(slow_cleanup, "task")
        tasks.add_task(note, "next task")

    @router.get("/hung", dependencies=[Depends(never_closes)])
    async def hung():
        pass

    @router.websocket("/hung", dependencies=[Depends(never_closes)])
    async def hung_session(session: WebSocket):
        await session.accept()

    @router.get("/wait")
    async def wait():
        await slow_cleanup("route")

    async def wait_in_a_generator():
        yield "first"
        await slow_cleanup("stream")

    router.get("/stream/event-source", response_class=EventSourceResponse)(wait_in_a_generator)
    router.get("/stream/generator")(lambda: StreamingResponse(wait_in_a_generator()))

    @router.get("/stream/producer")
    async def producer():
        async def produce(emit):
            await emit(kit.Event("first", 1))
            await slow_cleanup("stream")

        return kit.EventStream(produce)

    @router.get("/stubborn")
    async def stubborn():
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep_forever()

    @router.post("/rows")
    @kit.route_rules(max_body_bytes=10_000_000)
    async def rows(body: Rows):
        return len(body.rows)

    async def around(request, call_next):
        try:
            return await call_next(request)
        finally:
            if request.url.path == "/wait":
                await anyio.sleep(0.2)
                note("middleware cleaned up")

    if behind_middleware:
        protect = app_module.protect
        app_module.protect = lambda app, rules: (
            [app.middleware("http")(around) for _ in range(2)],
            protect(app, rules),
        )


behind_middleware = partial(add_routes, True)
everywhere = pytest.mark.parametrize(
    "setup", [add_routes, behind_middleware], ids=["bare", "behind"]
)


@everywhere
def test_a_def_route_is_answered_on_time_and_drained_with_its_dependencies_open(serve, setup):
    service = serve(setup, request_budget=1, drain_timeout=20)
    with takes(1):
        assert ending(service.get("/thread")) == "budget_exceeded"
    assert (service.metric("app_requests_in_flight"), steps(service)) == (1, [1])
    service.signal()
    assert service.wait() == 0
    assert steps(service) == [1, 0, "rolled back"]
    line = service.lines("request")[-1]
    assert (line["status"], line["outcome"], "client_left" in line) == (
        504,
        "budget_exceeded",
        False,
    )


@everywhere
def test_nothing_that_a_cancelled_generator_yields_reaches_the_client(serve, setup):
    service = serve(setup, request_budget=1)
    for headers in ({}, {"x-request-timeout-ms": "500"}):
        received = []
        with (
            pytest.raises(httpx.RemoteProtocolError, match="incomplete"),
            service.stream("GET", "/done", headers=headers) as reply,
        ):
            for piece in reply.iter_text():
                received.append(piece)
        assert received == ["half an answer"]


@everywhere
@pytest.mark.parametrize("cut_by", ["budget_exceeded", "shutting_down"])
def test_a_background_task_that_is_cut_does_not_roll_back_its_request(serve, setup, cut_by):
    is_budget = cut_by == "budget_exceeded"
    service = serve(setup, request_budget=1 if is_budget else 60, drain_timeout=0.1)
    assert service.post("/order").status_code == 200
    eventually(lambda: steps(service))
    if not is_budget:
        service.signal()
        assert service.wait() == 0
    assert eventually(lambda: service.lines("request"))[-1]["outcome"] == cut_by
    assert (steps(service)[-1], "next task" in steps(service)) == ("committed", False)
    assert "a background task was cut short" in service.log


def test_a_dependency_whose_cleanup_hangs_gives_up_its_place(serve):
    service = serve(behind_middleware, request_budget=1)
    with connect(f"{service.url.replace('http', 'ws')}/hung", proxy=None):
        assert service.get("/hung").status_code == 200
    eventually(lambda: service.metric("app_requests_in_flight") == 0)
    assert service.log.count("the cleanup of a dependency gave up") == 2
    assert steps(service) == ["rolled back"] * 2


@needs_a_grace
def test_a_route_and_each_middleware_around_it_clean_up_after_the_client_has_left(serve):
    service = serve(behind_middleware)
    with service.connect(raw_request("/wait")):
        eventually(lambda: steps(service))
    assert eventually(lambda: service.lines("request"))[-1]["outcome"] == "client_left"
    assert steps(service) == ["waiting", "route cleaned up", *["middleware cleaned up"] * 2]


@needs_a_grace
@everywhere
@pytest.mark.parametrize("cut_by", ["client_left", "budget_exceeded", "shutting_down"])
def test_every_kind_of_stream_cleans_up(serve, setup, cut_by):
    seconds = 2 if cut_by == "budget_exceeded" else 60
    service = serve(setup, request_budget=seconds, drain_timeout=0.1)
    with ExitStack() as clients:
        for kind in ["event-source", "generator", "producer"] * 5:
            assert clients.enter_context(service.connect(raw_request(f"/stream/{kind}"))).recv(1)
        eventually(lambda: len(steps(service)) >= 15)
        if cut_by == "client_left":
            clients.close()
        elif cut_by == "shutting_down":
            service.signal()
            assert service.wait() == 0
        eventually(lambda: len(service.lines("request")) == 15)
    assert steps(service).count("stream cleaned up") == 15


@needs_a_grace
def test_cleanup_that_hangs_does_not_delay_the_reply_and_ends_with_the_grace(serve):
    service = serve(add_routes, request_budget=0.5, cancel_grace=2.5)
    with takes(0.5):
        assert ending(service.get("/stubborn")) == "budget_exceeded"
    assert 3 <= eventually(lambda: service.lines("request"))[-1]["seconds"] + 0.01 < 4


def relay_slowly():
    async def relay():
        await anyio.sleep(0.3)
        note("marked")

    app_module.open_resources = opening_too(lambda runtime: runtime.every(0.1, relay))


def test_a_round_has_the_requests_budget_and_not_its_period(serve):
    service = serve(relay_slowly)
    eventually(lambda: steps(service))
    hurried = serve(relay_slowly, request_budget=0.2)
    hurried.expect_traceback = True
    eventually(lambda: "timed out after 0.2 s" in hurried.log)


def test_a_body_model_is_guarded_on_a_route_that_raises_its_limit(serve):
    service, headers = serve(add_routes), {"content-type": "application/json"}
    reply = service.post("/rows", content=b'{"rows": [' + b"[]," * 2_000_000, headers=headers)
    assert (reply.status_code, "200000 values" in reply.json()["detail"]) == (413, True)
    assert service.post("/rows", json={"rows": ["x" * 9_000_000]}).json() == 1
