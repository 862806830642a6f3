"""A WebSocket is served under the same guarantees as a request."""

from functools import partial

import anyio
import pytest
from fastapi import WebSocket
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from my_service.kit import Problem, route_rules

from ..fixture.routes import Sources, router
from ..support.service import raw_request
from ..support.upstream import assert_released, quick_source, wait_for_calls
from ..support.waiting import eventually, takes

UPGRADE = {"connection": "upgrade", "upgrade": "websocket", "sec_websocket_version": 13}
UPGRADE["sec_websocket_key"] = "AAAAAAAAAAAAAAAAAAAAAA=="


def add_routes():
    @router.websocket("/echo")
    async def echo(websocket: WebSocket, sources: Sources):
        await websocket.accept()
        while (text := await websocket.receive_text()) != "bye":
            if text == "order":
                await sources["docs"].post_json("charge", {})
                await sources["docs"].post_json("order", {})
            elif text in ("refuse", "bug"):
                raise Problem(409, "conflict", "") if text == "refuse" else KeyError(text)
            await websocket.send_text(text)

    @router.websocket("/short")
    @route_rules(budget=0.3)
    async def short(websocket: WebSocket, sources: Sources):
        await echo(websocket, sources)

    @router.websocket("/flood")
    async def flood(websocket: WebSocket):
        await websocket.accept()
        while True:
            await websocket.send_bytes(b"x" * 200_000)

    @router.websocket("/deaf")
    @route_rules(cancel_on_disconnect=True)
    async def deaf(websocket: WebSocket):
        await websocket.accept()
        await anyio.sleep_forever()

    @router.websocket("/at-once")
    async def at_once(websocket: WebSocket, sources: Sources):
        await websocket.accept()
        await anyio.sleep(1.2)
        await sources["docs"].post_json("order", {})

    @router.websocket("/watch")
    @route_rules(cancel_on_disconnect=True)
    async def watch(websocket: WebSocket, sources: Sources):
        await websocket.accept()
        await websocket.send_json(await sources["news"].get_json())


def open_socket(service, path="/echo", **options):
    return connect(service.url.replace("http", "ws") + path, proxy=None, max_size=None, **options)


def closing_of(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(10)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def outcomes(service, count):
    eventually(lambda: len(service.lines("request")) >= count)
    return [line["outcome"] for line in service.lines("request")]


def test_keys_origins_and_admission_apply_to_the_handshake(serve):
    service = serve(add_routes, api_keys="key", max_requests=1, cors_origins="https://shop.example")
    key = {"additional_headers": {"authorization": "Bearer key"}}

    def refusal(**options):
        ended = len(service.lines("request"))
        with pytest.raises(InvalidStatus) as refused, open_socket(service, **options):
            pass
        outcomes(service, ended + 1)  # Until then it has the only slot.
        return refused.value.response.status_code

    assert refusal() == refusal(subprotocols=["bearer", "wrong"]) == 401
    assert refusal(origin="https://other.example", **key) == refusal(path="/none", **key) == 403
    with open_socket(service, origin="https://shop.example", subprotocols=["bearer", "key"]) as ws:
        assert ws.subprotocol == "bearer"
        assert refusal(**key) == 503
    assert outcomes(service, 6)[:3] == ["unauthorized", "unauthorized", "forbidden"]
    with service.connect(raw_request("/echo", **UPGRADE | {"sec_websocket_version": 1})) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 426")


def test_every_ending_has_its_close_frame_and_its_log_line(serve):
    service = serve(add_routes, max_body_bytes=300_000, request_budget=0.2)
    service.expect_traceback = True
    with open_socket(service) as socket, takes(0.3), open_socket(service, "/short") as short:
        assert closing_of(short) == (1011, "budget_exceeded")
        for text in ("é" * 150_000, ["in ", "parts"]):  # It has outlived the request's budget.
            socket.send(text)
            assert socket.recv() == "".join(text)
    assert outcomes(service, 2) == ["budget_exceeded", "done"]
    for count, (text, closing, outcome) in enumerate(
        [
            ("bye", (1000, ""), "done"),
            ("refuse", (1008, "conflict"), "conflict"),
            ("é" * 150_001, (1009, "body_too_large"), "body_too_large"),
            ("bug", (1011, "internal"), "internal"),
        ],
        start=3,
    ):
        with open_socket(service) as socket:
            socket.send(text)
            assert closing_of(socket) == closing
        assert outcomes(service, count)[-1] == outcome
    assert service.log.count("Traceback") == 1


def test_a_peer_that_is_dead_or_stops_reading_is_cut_off_and_a_live_one_is_not(serve):
    service = serve(add_routes, heartbeat=0.1, send_timeout=0.8)
    with open_socket(service) as alive:
        paths = ("/echo", "/flood", "/deaf")
        silent = [service.connect(raw_request(path, **UPGRADE), 4096) for path in paths]
        try:
            silent[2].recv(4096)
            silent[2].sendall(b"\x81\x82\0\0\0\0hi")  # A message that its handler never reads.
            outcomes(service, 3)
        finally:
            for each in silent:
                each.close()
        assert all(line["client_left"] for line in service.lines("request"))
        alive.send("still here")
        assert alive.recv() == "still here"


def test_a_client_that_leaves_lets_a_write_end_and_cancels_a_route_that_asks(serve, upstream):
    upstream.scripts["/docs/charge"] = lambda call: (call.pause(0.3), quick_source(call))
    upstream.scripts |= {"/docs/order": quick_source, "/news": lambda call: call.hang()}
    service = serve(add_routes)
    with (
        open_socket(service) as writer,
        open_socket(service, "/watch"),
        open_socket(service, "/at-once"),
    ):
        writer.send("order")
        wait_for_calls(upstream, 2)
    assert_released(upstream.calls_to("/news"))
    wait_for_calls(upstream, 2, "/docs/order")


def test_shutdown_closes_each_session_after_its_current_message(serve, upstream):
    upstream.scripts["/docs/charge"] = lambda call: (call.pause(0.5), quick_source(call))
    upstream.scripts["/docs/order"] = quick_source
    service = serve(add_routes, drain_timeout=30)
    with open_socket(service) as idle, open_socket(service) as busy:
        with open_socket(service, "/deaf") as deaf:
            busy.send("order")
            wait_for_calls(upstream, 1)
            service.signal()
            assert closing_of(idle) == closing_of(deaf) == (1001, "shutting_down")
        assert busy.recv() == "order"
        assert closing_of(busy) == (1001, "shutting_down")
    assert service.wait(10) == 0


def test_messages_count_as_memory_until_the_app_asks_for_the_next(serve):
    service = serve(add_routes, max_held_bytes=14_000_000)
    with open_socket(service) as echo:
        for _ in range(3):
            echo.send("x" * 1_000_000)
            assert len(echo.recv()) == 1_000_000
        eventually(lambda: service.metric("app_held_bytes") == 0)
        deaf = partial(open_socket, service, "/deaf", close_timeout=0)
        with deaf() as first, deaf() as second:
            first.send("x" * 1_000_000)
            second.send("x" * 1_000_000)
            eventually(lambda: service.metric("app_held_bytes") >= 12_000_000)
            echo.send("x" * 1_000_000)
            assert closing_of(echo) == (1013, "overloaded")
    eventually(lambda: service.metric("app_requests_total", outcome="overloaded") == 1)
