"""What a client that leaves stops, and what it does not."""

import threading
import time

import anyio
import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse

from my_service.demo.server import Call
from my_service.kit.events import Event
from my_service.kit.web.rules import route_rules
from my_service.kit.web.sse import EventStream

from ..fixture import app as app_module
from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import assert_released, quick_source, wait_for_calls
from ..support.waiting import eventually, takes


async def charge_then_record(sources):
    await sources["docs"].post_json("charge", {})
    await sources["docs"].post_json("order", {})


async def commit_afterwards(sources: Sources):
    yield
    await sources["docs"].post_json("order", {})


def add_routes():
    @router.post("/checkout", status_code=201)
    async def checkout(sources: Sources, basket: dict):
        await charge_then_record(sources)

    @router.post("/quote")
    @route_rules(cancel_on_disconnect=True)
    async def quote(sources: Sources):
        await charge_then_record(sources)

    @router.get("/confirm")
    @route_rules(cancel_on_disconnect=False)
    async def confirm(sources: Sources):
        await charge_then_record(sources)

    @router.post("/late-reader")
    async def late_reader(sources: Sources, request: Request):
        await sources["docs"].post_json("charge", {})
        body = await request.json()
        await sources["docs"].post_json("order", [body, await request.is_disconnected()])

    @router.get("/receipt")
    async def receipt(sources: Sources, tasks: BackgroundTasks, first: float = 0):
        await anyio.sleep(first)
        tasks.add_task(charge_then_record, sources)

    @router.post("/blocking", dependencies=[Depends(commit_afterwards)])
    def blocking():
        time.sleep(0.6)

    @router.post("/events", dependencies=[Depends(commit_afterwards)])
    @router.get("/events", dependencies=[Depends(commit_afterwards)])
    async def events(sources: Sources, tasks: BackgroundTasks, kind: str):
        async def produce(emit):
            await emit(Event("first", 1))
            await sources["news"].get_json()

        async def generate():
            yield b"first"
            await sources["news"].get_json()

        tasks.add_task(sources["docs"].post_json, "receipt", {})
        return EventStream(produce) if kind == "producer" else StreamingResponse(generate())


def behind_middleware(order):
    async def pass_through(request, call_next):
        response = await call_next(request)
        await anyio.sleep(float(request.query_params.get("linger", 0)))
        return response

    add_routes()
    protect = app_module.protect

    def protect_with_middleware(app, rules):
        steps = [lambda: app.middleware("http")(pass_through), lambda: protect(app, rules)]
        for step in steps[::order]:
            step()

    app_module.protect = protect_with_middleware


def middleware_added_first():
    behind_middleware(1)


def middleware_added_last():
    behind_middleware(-1)


everywhere = pytest.mark.parametrize("setup", [add_routes, middleware_added_last])


@pytest.fixture
def charged(upstream):
    """The charge is answered when the test sets this."""
    go = threading.Event()
    upstream.scripts["/docs/charge"] = lambda call: (call.wait_for(go.is_set), quick_source(call))
    upstream.scripts["/docs/order"] = upstream.scripts["/docs/receipt"] = quick_source
    return go


def leave_during_the_charge(service, upstream, request):
    with service.connect(request):
        wait_for_calls(upstream, 1)
    assert not upstream.calls[0].hung_up.wait(0.3)
    assert service.metric("app_requests_in_flight") == 1


def last_line(service):
    return eventually(lambda: service.lines("request"))[-1]


@everywhere
def test_a_write_runs_to_its_end_after_its_client_has_left(serve, upstream, charged, setup):
    service = serve(setup)
    leave_during_the_charge(service, upstream, raw_request("/checkout", {}))
    charged.set()
    line = last_line(service)
    assert (line["status"], line["outcome"], line["client_left"]) == (201, "done", True)
    assert [call.path for call in upstream.calls] == ["/docs/charge", "/docs/order"]


@everywhere
def test_a_callers_deadline_is_answered_on_time_and_the_write_goes_on(
    serve, upstream, charged, setup
):
    service = serve(setup)
    with takes(0.3):
        response = service.post("/checkout", json={}, headers={"x-request-timeout-ms": "300"})
    assert (ending(response), response.headers["x-should-retry"]) == ("budget_exceeded", "false")
    assert service.get("/healthz").status_code == 200  # The connection is fit for another.
    charged.set()
    assert (last_line(service)["status"], last_line(service)["outcome"]) == (201, "done")
    assert [int(call.headers["x-request-timeout-ms"]) > 5000 for call in upstream.calls] == [1, 1]


def test_a_route_can_choose_either_way(serve, upstream, charged):
    service = serve(add_routes)
    leave_during_the_charge(service, upstream, raw_request("/confirm"))
    with service.connect(raw_request("/quote", {})):
        wait_for_calls(upstream, 2)
    assert_released([upstream.calls[1]])
    assert last_line(service)["outcome"] == "client_left"
    charged.set()
    eventually(lambda: len(service.lines("request")) == 2)
    assert len(upstream.calls_to("/docs/order")) == 1


def mount_an_app():
    inner, protect = FastAPI(), app_module.protect

    @inner.post("/wait/{name}")
    @route_rules(cancel_on_disconnect=True)
    async def wait():
        await anyio.sleep_forever()

    app_module.protect = lambda app, rules: (
        app.mount("/inner", GZipMiddleware(inner)),
        protect(app, rules),
    )


def test_a_mounted_apps_route_can_choose_too(serve):
    service = serve(mount_an_app)
    with service.connect(raw_request("/inner/wait/a", {})):
        eventually(lambda: service.metric("app_requests_in_flight") == 1)
    assert last_line(service)["outcome"] == "client_left"


def test_a_body_that_arrived_can_be_read_after_its_client_has_left(serve, upstream, charged):
    service = serve(add_routes)
    leave_during_the_charge(service, upstream, raw_request("/late-reader", {"n": 1}))
    charged.set()
    assert eventually(lambda: upstream.calls_to("/docs/order"))[0].json == [{"n": 1}, True]


def test_a_write_whose_body_never_arrives_never_starts(serve, upstream):
    service = serve(add_routes)
    with service.connect(raw_request("/checkout", {}, content_length=99)):
        eventually(lambda: service.metric("app_requests_in_flight") == 1)
    assert last_line(service)["outcome"] == "client_left"
    impatient = raw_request("/checkout", {}, content_length=99, x_request_timeout_ms=100)
    with service.connect(impatient) as client:
        assert b"x-should-retry" not in client.recv(4096)
    eventually(lambda: service.metric("app_requests_in_flight") == 0)
    assert not upstream.calls


def test_the_budget_still_bounds_a_write_and_says_so(serve, upstream, charged):
    service = serve(add_routes, request_budget=1.5)
    leave_during_the_charge(service, upstream, raw_request("/checkout", {}))
    assert last_line(service)["outcome"] == "budget_exceeded"
    assert_released(upstream.calls)
    assert "a write was cut short" in service.log


@pytest.mark.parametrize("work", [raw_request("/checkout", {}), raw_request("/receipt")], ids=len)
def test_shutdown_drains_work_that_has_no_client(serve, upstream, charged, work):
    service = serve(add_routes, drain_timeout=20)
    leave_during_the_charge(service, upstream, work)
    service.signal()
    assert eventually(lambda: service.lines("shutdown: draining"))[0]["in_flight"] == 1
    assert not upstream.calls[0].hung_up.wait(0.5)
    charged.set()
    assert service.wait() == 0
    assert len(upstream.calls_to("/docs/order")) == 1


def test_a_write_that_shutdown_cuts_is_not_offered_for_a_retry(serve, upstream):
    service = serve(add_routes, drain_timeout=0.1)
    upstream.scripts["/docs/charge"] = lambda call: (service.signal(), call.hang())
    response = service.post("/checkout", json={})
    assert (ending(response), response.headers["x-should-retry"]) == ("shutting_down", "false")
    assert "retry-after" not in response.headers
    assert service.wait() == 0


@everywhere
def test_background_tasks_have_a_budget_of_their_own(serve, upstream, charged, setup):
    upstream.scripts["/docs/charge"] = lambda call: (call.pause(1.2), quick_source(call))
    service = serve(setup, request_budget=2.5)
    response = service.get("/receipt?first=1.5", headers={"x-request-timeout-ms": "2400"})
    assert response.status_code == 200
    assert last_line(service)["outcome"] == "done"
    assert len(upstream.calls_to("/docs/order")) == 1


def test_a_reply_that_middleware_sits_on_keeps_its_background_tasks(serve, upstream, charged):
    charged.set()
    service = serve(middleware_added_first)
    service.get("/receipt?linger=1.5", headers={"x-request-timeout-ms": "1000"})
    wait_for_calls(upstream, 1, "/docs/order")


@everywhere
def test_a_def_handler_past_its_budget_does_not_report_what_is_rolled_back(serve, upstream, setup):
    response = serve(setup, request_budget=0.3).post("/blocking")
    assert (ending(response), response.headers["x-should-retry"]) == ("budget_exceeded", "false")
    assert not upstream.calls


def test_a_background_task_that_spends_its_budget_is_a_warning(serve, upstream, charged):
    service = serve(add_routes, request_budget=0.5)
    assert service.get("/receipt").status_code == 200
    assert last_line(service)["outcome"] == "budget_exceeded"
    assert '"a background task was cut short' in service.log


@everywhere
@pytest.mark.parametrize("kind", ["producer", "generator"])
def test_only_the_stream_stops_and_what_follows_it_still_runs(
    serve, upstream, charged, setup, kind
):
    upstream.scripts["/news"] = Call.hang
    service = serve(setup)
    for count, body in enumerate([None, {}], 1):
        with service.connect(raw_request(f"/events?kind={kind}", body)) as client:
            assert b" 200 " in client.recv(4096)
            wait_for_calls(upstream, count, "/news")
        assert_released(upstream.calls_to("/news"))
        wait_for_calls(upstream, count, "/docs/receipt")
        wait_for_calls(upstream, count, "/docs/order")
    assert last_line(service)["outcome"] == "client_left"


@everywhere
def test_a_stream_that_a_deadline_cuts_never_looks_whole(serve, upstream, charged, setup):
    upstream.scripts["/news"] = Call.hang
    for limits, headers in (({"request_budget": 0.5}, {}), ({}, {"x-request-timeout-ms": "500"})):
        service = serve(setup, **limits)
        assert ending(service.get("/events?kind=producer", headers=headers)) == "budget_exceeded"
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            service.get("/events?kind=generator", headers=headers)


@everywhere
def test_a_stream_that_fails_never_looks_whole(serve, upstream, charged, setup):
    upstream.scripts["/news"] = lambda call: call.reply({}, 400)
    service = serve(setup)
    assert ending(service.get("/events?kind=producer")) == "upstream_error"
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        service.get("/events?kind=generator")
    old_client = raw_request("/events?kind=generator").replace(b"HTTP/1.1", b"HTTP/1.0")
    with service.connect(old_client) as client, pytest.raises(ConnectionResetError):
        while client.recv(4096):
            pass
