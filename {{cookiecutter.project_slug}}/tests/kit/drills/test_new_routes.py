"""A route that a user adds gets the patterns with no effort."""

import asyncio
import time

import anyio
from fastapi import BackgroundTasks, HTTPException
from fastapi.responses import JSONResponse

from my_service.kit.events import Event
from my_service.kit.upstream.errors import UpstreamError
from my_service.kit.web.sse import EventStream

from ..fixture import app as app_module
from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.upstream import assert_no_further_calls, wait_for_calls
from ..support.waiting import eventually


class Teapot(Exception):
    pass


ERRORS = {
    "missing": lambda: HTTPException(404, "no such thing"),
    "teapot": Teapot,
    "bug": lambda: KeyError("private-text"),
    "a": lambda: UpstreamError("a", "failed"),
    "b": lambda: UpstreamError("b", "failed"),
}


def add_routes():
    @router.get("/fail")
    async def fail(kinds: str):
        async def child(kind):
            raise ERRORS[kind]()

        async with anyio.create_task_group() as outer, anyio.create_task_group() as inner:
            outer.start_soon(anyio.sleep_forever)
            for kind in kinds.split(","):
                inner.start_soon(child, kind)

    @router.get("/stream")
    async def stream(early: bool):
        async def produce(emit):
            if not early:
                await emit(Event("item", 1))
            raise HTTPException(404)

        return EventStream(produce)

    @router.get("/stall")
    async def stall(sources: Sources):
        await sources["docs"].get_json()  # So that the next call has a connection ready.
        end = time.monotonic() + 1.2
        while time.monotonic() < end:
            pass
        await sources["docs"].get_json()

    @router.get("/later")
    async def later(sources: Sources, tasks: BackgroundTasks):
        tasks.add_task(anyio.sleep, 0.1)
        tasks.add_task(sources["docs"].get_json)

    @router.get("/stray")
    async def await_a_cancelled_future():
        raise asyncio.CancelledError

    protect = app_module.protect

    def protect_with_handler(app, rules):
        app.add_exception_handler(Teapot, lambda request, error: JSONResponse("tea", 418))
        protect(app, rules)

    app_module.protect = protect_with_handler


def test_an_error_from_a_task_group_reaches_its_ordinary_handler(serve):
    service = serve(add_routes)
    for kinds in ("missing", "missing,missing"):
        response = service.get(f"/fail?kinds={kinds}")
        assert (response.status_code, response.json()["detail"]) == (404, "no such thing")
    assert service.get("/fail?kinds=teapot").status_code == 418


def test_a_group_maps_by_its_leaves_and_every_cause_is_logged(serve):
    service = serve(add_routes)
    assert ending(service.get("/fail?kinds=a,b")) == "upstream_error"
    eventually(lambda: len(service.lines("a failed")) == len(service.lines("b failed")) == 1)

    service.expect_traceback = True
    response = service.get("/fail?kinds=a,bug")
    assert ending(response) == "internal"
    assert "private-text" not in response.text
    assert "KeyError" in eventually(lambda: service.lines("unexpected error"))[0]["exception"]


def test_a_stream_that_fails_gets_a_status_or_else_an_error_event(serve):
    service = serve(add_routes)
    early, late = service.get("/stream?early=true"), service.get("/stream?early=false")
    assert (early.status_code, ending(early)) == (404, "not_found")
    assert (late.status_code, ending(late)) == (200, "not_found")


def test_a_stall_is_reported_and_no_call_starts_after_the_deadline(serve, upstream):
    service = serve(add_routes, request_budget=1)
    assert ending(service.get("/stall")) == "budget_exceeded"
    assert_no_further_calls(upstream)
    assert len(upstream.calls) == 1
    eventually(lambda: "in stall" in str(service.lines("the event loop is stalled")))


def test_the_end_of_a_reply_is_not_taken_for_a_disconnect(serve, upstream):
    assert serve(add_routes).get("/later").status_code == 200
    wait_for_calls(upstream, 1)


def test_a_stray_cancellation_is_a_problem_reply(serve):
    service = serve(add_routes, backend="asyncio")
    service.expect_traceback = True
    assert ending(service.get("/stray")) == "internal"
