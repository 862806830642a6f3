"""Clients that stop reading, read slowly, upload too much, or misuse a connection."""

import time

import pytest
from fastapi import Request, Response

from my_service.demo.server import Call
from my_service.kit.events import Event
from my_service.kit.web.sse import EventStream

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import assert_released, wait_for_calls
from ..support.waiting import eventually, takes


def add_routes():
    @router.get("/relay")
    async def relay(sources: Sources):
        async def produce(emit):
            async def read(reply):
                while chunk := await reply.receive():
                    for start in range(0, len(chunk), 1000):
                        await emit(Event("piece", chunk[start : start + 1000]))

            await sources["docs"].call("GET", "", read)

        return EventStream(produce)

    @router.get("/big")
    async def big():
        return Response(b"x" * 12_000_000)

    @router.post("/upload")
    async def upload(request: Request, body: list[dict]):
        return len(await request.body())


def flood(call):
    call.start()
    while True:
        call.write(b"x" * 65536)


def wait_until_level(call):
    def level():
        before = call.bytes_sent
        time.sleep(0.25)
        return 0 < before == call.bytes_sent

    eventually(level)
    assert call.bytes_sent < 40_000_000


def test_a_client_that_stops_reading_is_cut_off_and_the_upstream_is_not_blamed(serve, upstream):
    upstream.scripts["/docs"] = flood
    service = serve(add_routes, send_timeout=2, call_timeout=1)
    with service.connect(raw_request("/relay"), receive_buffer=4096):
        wait_for_calls(upstream, 1)
        wait_until_level(upstream.calls[0])
        assert_released(upstream.calls, within=4)
        [line] = eventually(lambda: service.lines("request"))
    assert line["outcome"] == "client_left"
    assert line["seconds"] >= 2
    assert "timed out" not in service.log


def test_a_client_that_stops_reading_does_not_spoil_shutdown(serve, upstream):
    upstream.scripts["/docs"] = flood
    service = serve(add_routes, drain_timeout=0.2, cleanup_timeout=1)
    with service.connect(raw_request("/relay"), receive_buffer=4096):
        wait_for_calls(upstream, 1)
        wait_until_level(upstream.calls[0])
        service.signal()
        assert service.wait() == 0


def test_a_slow_but_steady_reader_gets_everything(serve):
    service, received = serve(add_routes, send_timeout=1), 0
    with service.connect(raw_request("/big", connection="close"), 65536) as client:
        while data := client.recv(65536):
            received += len(data)
            if received < 1_500_000:  # Too slow to make room in a kernel buffer of megabytes.
                time.sleep(len(data) / 600_000)
    assert received > 12_000_000


@pytest.mark.parametrize("chunked", [False, True])
def test_a_50_mb_body_gets_a_quick_413_in_flat_memory(serve, chunked):
    service, pieces = serve(add_routes, max_body_bytes=100_000), [b" " * 1_000_000] * 50
    before = service.process.memory_info().rss
    began = time.monotonic()
    response = service.post("/upload", content=iter(pieces) if chunked else b"".join(pieces))
    assert (response.status_code, ending(response)) == (413, "body_too_large")
    assert time.monotonic() - began < 3
    assert service.process.memory_info().rss - before < 20_000_000
    eventually(lambda: service.metric("app_requests_in_flight") == 0)


def test_a_body_at_the_limit_is_whole_and_deep_nesting_is_refused(serve):
    service = serve(add_routes, max_body_bytes=1_000_000)
    headers = {"content-type": "application/json"}
    response = service.post("/upload", content=b"[]".ljust(1_000_000), headers=headers)
    assert response.json() == 1_000_000
    response = service.post("/upload", content=b"[" * 500_000 + b"]" * 500_000, headers=headers)
    assert (response.status_code, ending(response)) == (413, "body_too_large")


def test_a_stalled_upload_spends_the_budget(serve):
    service = serve(add_routes, request_budget=0.4)
    with takes(0.4), service.connect(raw_request("/upload", [], content_length=999)) as client:
        assert b"budget_exceeded" in client.recv(4096)
    assert service.metric("app_requests_in_flight") == 0


def test_a_closed_connection_gives_its_descriptor_back_at_once(serve, upstream):
    service = serve(request_budget=0.3)
    before = len(service.process.net_connections())
    upstream.scripts = dict.fromkeys(upstream.scripts, Call.hang)
    for request in (b"", raw_request("/healthz"), raw_request("/v1/search?q=x") * 2):
        with service.connect(request) as client:
            if b"healthz" in request:
                client.recv(4096)
    eventually(lambda: service.lines("request"))
    eventually(lambda: len(service.process.net_connections()) <= before, timeout=3)


def test_a_client_that_pipelines_and_leaves_is_noticed_at_the_next_write(serve, upstream):
    upstream.scripts = dict.fromkeys(upstream.scripts, Call.hang)
    service = serve(heartbeat=0.05)
    with service.connect(raw_request("/v1/search/stream?q=x") * 2):
        wait_for_calls(upstream, 3)
    assert_released(upstream.calls, within=2)
    service.signal()
    assert service.wait() == 0  # Nothing is still waiting to read the second request.


def test_an_idle_connection_outlasts_the_usual_five_seconds(serve):
    with serve().connect(raw_request("/healthz")) as client:
        assert b"200" in client.recv(4096)
        client.settimeout(6.5)
        with pytest.raises(TimeoutError):
            client.recv(1)


def test_only_http_1_is_offered(serve):
    service = serve()
    h2c = raw_request("/healthz", connection="upgrade", upgrade="h2c", http2_settings="")
    with service.connect(h2c) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
    with service.connect(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 4")


def test_half_a_requests_head_does_not_hold_a_connection(serve):
    service = serve(send_timeout=0.4)
    with takes(0.4), service.connect(b"GET /healthz HTTP/1.1\r\nhost: loc") as client:
        assert client.recv(1) == b""
