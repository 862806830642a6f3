import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

from my_service.demo.server import Call
from my_service.kit import open_workers, request_id

from ..fixture import app as app_module
from ..fixture.routes import router
from ..support.events import ending
from ..support.opening import crashing_resource, opening_too
from ..support.service import PACKAGE, accepts_connections, raw_request
from ..support.upstream import assert_released, quick_source, wait_for_calls
from ..support.waiting import eventually, takes


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_short_work_finishes_and_endless_work_is_told_why(serve, upstream, number):
    def news(call):
        call.wait_for(lambda: call.query["q"] == "short" and service.lines("shutdown: draining"))
        quick_source(call)

    upstream.scripts["/news"] = news
    service = serve(drain_timeout=1)
    paths = ["/v1/search?q=short", "/v1/search/stream?q=endless", "/v1/search?q=endless"]
    with ThreadPoolExecutor() as pool, service.connect():  # An idle connection holds nothing up.
        replies = pool.map(service.get, paths)
        wait_for_calls(upstream, 9)
        with takes(1):
            service.signal(number)
            eventually(lambda: not accepts_connections(service.port))
            assert service.wait() == 0
        short, stream, plain = replies
    assert (short.status_code, short.headers["connection"]) == (200, "close")
    assert (stream.status_code, ending(stream)) == (200, "shutting_down")
    assert (plain.status_code, ending(plain)) == (503, "shutting_down")
    assert plain.headers["retry-after"]
    assert service.lines("shutdown: cancelling")[0]["in_flight"] == 2
    assert_released(call for call in upstream.calls_to("/news") if call.query["q"] == "endless")


def test_requests_are_served_during_the_delay_and_a_second_signal_skips_it(serve, upstream):
    service = serve(drain_delay=60, drain_timeout=60)
    service.signal()
    eventually(lambda: service.get("/readyz").status_code == 503)
    assert service.get("/healthz").status_code == 200
    assert service.get("/v1/search?q=x").status_code == 200

    upstream.scripts["/news"] = Call.hang
    with service.connect(raw_request("/v1/search?q=x")) as client:
        wait_for_calls(upstream, 6)
        with takes(0):
            service.signal()
            assert service.wait() == 0
        assert b"shutting_down" in client.recv(4096)


def test_a_signal_during_start_up_exits_at_once(tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", PACKAGE, "demo"], cwd=tmp_path, env=os.environ | {"APP_PORT": "0"}
    )
    try:
        # More memory than a bare interpreter: it is in the middle of its imports.
        eventually(lambda: psutil.Process(process.pid).memory_info().rss > 25_000_000)
        with takes(0):
            process.terminate()
            assert process.wait(10) == 0
    finally:
        process.kill()


def add_stuck_routes():
    @router.get("/swallow")
    async def swallow_cancellation():
        while True:
            try:  # noqa: SIM105
                await anyio.sleep(60)
            except BaseException:
                pass

    @router.get("/spin")
    async def block_the_loop():
        while True:
            time.monotonic()

    @router.get("/thread")
    async def leave_a_thread():
        def never_returns():
            time.sleep(60)

        await anyio.to_thread.run_sync(never_returns)


@pytest.mark.parametrize(
    ("path", "stuck"),
    [
        ("/swallow", "swallow_cancellation"),
        ("/spin", "block_the_loop"),
        ("/thread", "never_returns"),
    ],
)
def test_whatever_hangs_the_process_goes_and_says_what_was_stuck(serve, path, stuck):
    service = serve(add_stuck_routes, drain_timeout=0.2, cleanup_timeout=0.2)
    service.expect_traceback = True
    with service.connect(raw_request(path)):
        if path == "/spin":
            eventually(lambda: stuck in str(service.lines("the event loop is stalled")))
        else:
            eventually(lambda: service.metric("app_requests_in_flight") == 1)
        with takes(0.9):
            service.signal()
            assert service.wait() == 1
    assert stuck in service.log.partition("Shutdown is stuck")[2]


def crash_in_the_background():
    async def crash():
        while not await anyio.Path("crash-now").exists():  # noqa: ASYNC110
            await anyio.sleep(0.02)
        raise RuntimeError("boom")

    app_module.open_resources = opening_too(lambda runtime: runtime.start("job", crash))


def crash_inside_a_resource():
    resource = crashing_resource(lambda: os.path.exists("crash-now"))
    app_module.open_resources = opening_too(lambda runtime: runtime.enter(resource))


@pytest.mark.parametrize("setup", [crash_in_the_background, crash_inside_a_resource])
def test_a_crashed_background_task_drains_and_exits_non_zero(serve, upstream, setup):
    def crash_then_answer(call):
        (service.folder / "crash-now").touch()
        call.wait_for(lambda: service.lines("shutdown: draining"))
        quick_source(call)

    upstream.scripts["/news"] = crash_then_answer
    service = serve(setup, drain_timeout=10)
    service.expect_traceback = True
    assert service.get("/v1/search?q=x").status_code == 200
    assert service.wait() == 1
    assert "boom" in service.log
    assert all(line.startswith("{") for line in service.log.splitlines())


def report_each_request_from_workers():
    async def open_reporting(runtime):
        receiver = await runtime.open_upstream("receiver", runtime.settings.sources["wiki"])
        jobs = await runtime.enter(open_workers(carry=[request_id]))
        runtime.on_request_end(lambda line: jobs.submit(receiver.post_json, "report", line))

    app_module.open_resources = opening_too(open_reporting)


def test_background_jobs_are_drained_with_their_request_id(serve, upstream):
    def receive(call):
        call.wait_for(lambda: service.lines("shutdown: closing resources"))
        call.reply({})

    upstream.scripts["/wiki/report"] = receive
    service = serve(report_each_request_from_workers)
    service.get("/v1/search?q=x", headers={"x-request-id": "abc"})
    service.signal()
    assert service.wait() == 0
    [call] = upstream.calls_to("/wiki/report")
    assert (call.json["outcome"], call.headers["x-request-id"]) == ("done", "abc")
    assert not call.hung_up.is_set()


def test_a_background_job_that_hangs_does_not_hold_up_the_exit(serve, upstream):
    upstream.scripts["/wiki/report"] = Call.hang
    service = serve(report_each_request_from_workers, cleanup_timeout=0.5)
    service.get("/v1/search?q=x")
    service.signal()
    assert service.wait() == 0
    assert service.lines("1 unfinished jobs were dropped")
