"""Bodies that are streamed through the service, in either direction."""

import gc
import logging
import socket
import struct
import threading
import time

import anyio
import httpx
import pytest
from fastapi import Request
from fastapi.responses import FileResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from my_service.demo.server import Call
from my_service.kit import BodyStream, route_rules

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import answer_with, assert_released, quick_source, wait_for_calls
from ..support.waiting import eventually, takes

log = logging.getLogger(__name__)

MEGABYTE = b"x" * 1_000_000


def add_routes():
    @router.post("/up")
    @route_rules(max_body_bytes=10**9)
    async def up(request: Request, sources: Sources, to: str):
        try:
            reply = await sources["docs"].post(to, content=request.stream(), timeout=60)
        except ClientDisconnect:
            await sources["docs"].post_json("cleaned-up", {})
            raise
        return reply.json()

    @router.get("/down")
    async def down(sources: Sources):
        async def produce(emit):
            async with sources["docs"].stream("GET", "file", timeout=60) as reply:
                response.headers["content-type"] = reply.raise_for_status().headers["content-type"]
                async for piece in reply.aiter_bytes():
                    await emit(piece)

        response = BodyStream(produce)
        return response

    @router.get("/generator")
    async def generator(sources: Sources, first: float = 0):
        async def pieces():
            try:
                await anyio.sleep(first)
                with anyio.fail_after(60):  # Its scope is open at the `yield`, as people write it.
                    while True:
                        yield MEGABYTE
            finally:
                if not first:
                    await sources["docs"].post_json("cleaned-up", {})

        kept.append(pieces())  # So that the garbage collector cannot be what closes it.
        return StreamingResponse(kept[-1])

    @router.get("/lines")
    async def lines(sources: Sources):
        try:
            while True:
                yield "x" * 100_000
        finally:
            await sources["docs"].post_json("cleaned-up", {})

    @router.get("/blocking")
    def blocking():
        try:
            while True:
                yield "x" * 100_000
        finally:
            log.warning("closed")

    gc.disable()
    kept = []
    router.get("/file")(lambda: FileResponse(__file__))


@pytest.fixture
def sink():
    """An upstream that keeps none of what it is sent."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        yield listener, f"/up?to=http://127.0.0.1:{listener.getsockname()[1]}"


def growth_during(service, work):
    def watch():
        while not done.wait(0.01):
            sizes.append(service.process.memory_info().rss)

    sizes, done = [service.process.memory_info().rss], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def test_200_mb_pass_up_and_down_in_flat_memory(serve, upstream, sink):
    def count_slowly_at_first():
        with sink[0].accept()[0] as connection:
            time.sleep(0.5)
            size, end = 0, b""
            while not end.endswith(b"\r\n0\r\n\r\n"):
                data = connection.recv(1_000_000)
                size, end = size + data.count(b"y"), (end + data[-7:])[-7:]
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n%d" % size)

    def pass_both_ways():
        threading.Thread(target=count_slowly_at_first, daemon=True).start()
        received = service.post(sink[1], content=iter([b"y" * 1_000_000] * 200)).json()
        assert 0 <= received - 200_000_000 < 9  # The headers have that letter too.
        with service.stream("GET", "/down") as reply:
            time.sleep(0.5)
            assert sum(map(len, reply.iter_raw())) == 200_000_000
        assert reply.headers["content-type"] == "video/mp4"

    upstream.scripts["/docs/file"] = lambda call: (
        call.start({"content-type": "video/mp4"}),
        [call.write(MEGABYTE) for _ in range(200)],
        call.end(),
    )
    service = serve(add_routes)
    assert growth_during(service, pass_both_ways) < 30_000_000


def test_a_client_that_leaves_an_upload_releases_the_upstream(serve, upstream, sink):
    upstream.scripts["/docs/cleaned-up"] = quick_source
    service, head = serve(add_routes), raw_request(sink[1], {}, content_length=10**9)
    with service.connect(head):
        taking, _ = sink[0].accept()
    with taking, takes(0):
        assert not b"".join(iter(lambda: taking.recv(65536), b"")).endswith(b"\n0\r\n\r\n")
    wait_for_calls(upstream, 1, "/docs/cleaned-up")

    with service.connect(head) as client, sink[0].accept()[0]:  # It has stopped taking the body.
        client.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                client.sendall(MEGABYTE)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        eventually(lambda: len(service.lines("request")) == 2, timeout=5)
    assert {(line["status"], line["outcome"]) for line in service.lines("request")} == {
        (499, "client_left")
    }


def test_a_body_stream_fails_with_a_status_or_a_cut_and_stops_with_its_client(serve, upstream):
    service = serve(add_routes)
    upstream.scripts["/docs/file"] = answer_with(404)
    assert ending(service.get("/down")) == "upstream_error"
    upstream.scripts["/docs/file"] = lambda call: (call.start(), call.write(b"half"), call.cut())
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        service.get("/down")
    upstream.scripts["/docs/file"] = Call.drip
    with service.stream("GET", "/down") as reply:
        next(reply.iter_raw())
    assert_released([upstream.calls[-1]])


def test_starlettes_own_responses_work_and_a_generator_is_closed(serve, upstream):
    upstream.scripts["/docs/cleaned-up"] = quick_source
    service = serve(add_routes, env={"ALLOW_BLOCKING_CALLS": "1"})
    with takes(0), service.connect(raw_request("/generator?first=30")) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
    for path in ("/generator", "/lines", "/blocking"):
        with service.connect(raw_request(path), 4096) as client:
            client.recv(4096)
            time.sleep(0.15)  # Until it is behind, and the generator is at its `yield`.
    wait_for_calls(upstream, 2, "/docs/cleaned-up")
    eventually(lambda: len(service.lines("closed")) == 1)
    part = service.get("/file", headers={"range": "bytes=3-8"})
    assert (part.status_code, part.text) == (206, "Bodies")


def test_a_waiting_client_is_asked_for_its_body_only_if_that_is_wanted(serve, upstream):
    upstream.scripts["/docs/take"] = lambda call: call.reply(call.json)
    service, key = serve(add_routes, api_keys="key"), {"authorization": "Bearer key"}
    for headers, first in [
        ({"content_length": 10**10, **key}, b"413"),
        ({}, b"401"),
        (key, b"100"),
    ]:
        head = raw_request("/up?to=take", [], expect="100-continue", **headers)[:-2]
        with service.connect(head) as client:
            answer = client.recv(4096)
            assert answer.startswith(b"HTTP/1.1 " + first)
            if first == b"100":
                client.sendall(b"[]")
                assert client.recv(4096).endswith(b"\r\n\r\n[]")
            else:
                assert b"connection: close" in answer
