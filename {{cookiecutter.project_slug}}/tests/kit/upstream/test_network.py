"""The default transport, against servers that misbehave."""

import socket
import ssl
import threading
from contextlib import suppress

import anyio
import httpx
import pytest
import trustme

from my_service.demo.server import PracticeUpstream
from my_service.kit import Policy, UpstreamError, open_upstream
from my_service.kit.upstream.network.environment import Proxies
from my_service.kit.upstream.network.tcp import TcpStream

from ..support.upstream import quick_source
from ..support.waiting import takes

pytestmark = pytest.mark.anyio

ONCE = Policy(attempts=1)
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"a": "b\r\nInjected: 1"}},
        {"headers": {"a: b": "c"}},
        {"method": "GET / HTTP/1.1\r\n\r\nGET"},
        {"headers": {"content-length": "1"}, "content": b"1GET /docs HTTP/1.1\r\n\r\n"},
        {"headers": {"content-length": "9"}, "content": b"short"},
    ],
)
async def test_a_request_that_could_be_read_as_two_is_not_sent(opened, upstream, options):
    async with opened() as client:
        with pytest.raises(httpx.LocalProtocolError):
            await client.request(**{"method": "GET", "url": "/a"} | options)
    assert not upstream.calls


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (b"", b""),
        (OK + b"content-length: 5\r\n\r\n123", b"123"),
        (OK + b"transfer-encoding: chunked\r\n\r\n2\r\n12\r\n", b"12"),
        (OK + b"transfer-encoding: chunked\r\n\r\n2\r\n12\r\nzz\r\n", b"12"),
        (OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\n12", b""),
        (OK + b"x: " + b"x" * 600_000 + b"\r\n\r\n", b""),
        (b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", b""),
    ],
    ids=["nothing", "short", "no last chunk", "bad chunk", "two lengths", "huge head", "upgrade"],
)
async def test_a_broken_reply_is_an_error_after_the_bytes_that_came(
    opened, upstream, sent, arrives
):
    upstream.scripts["/a"] = lambda call: (call.send_raw(sent), call.cut())
    got = b""
    async with opened(ONCE) as client:
        with pytest.raises(httpx.RemoteProtocolError):
            async with client.stream("GET", "/a") as response:
                async for piece in response.aiter_bytes():
                    got += piece
    assert got == arrives


@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_surplus_bytes_are_never_taken_for_the_next_reply(opened, upstream, method):
    reply = OK + b"content-length: 1\r\n\r\n1"
    upstream.scripts["/a"] = lambda call: call.send_raw(reply * 2)
    async with opened(ONCE) as client:
        await client.get("/docs")
        assert (await client.request(method, "/a")).content == (b"1" if method == "GET" else b"")
        assert (await client.get("/docs")).json()["from"] == "docs"
    first, second, third = (call.connection for call in upstream.calls)
    assert first is second is not third


@pytest.fixture
def mutual():
    """An HTTPS upstream with a private CA that asks for a certificate, and a client's context."""
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    server.verify_mode = ssl.CERT_REQUIRED
    for context in (server, client):
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.configure_trust(context)
    upstream = PracticeUpstream({"/a": quick_source}, server)
    with upstream.running():
        yield upstream, client


async def test_each_upstream_has_its_own_tls(mutual):
    upstream, context = mutual
    async with open_upstream("bank", upstream.url, verify=context) as bank:
        assert (await bank.get("/a")).status_code == 200
    async with open_upstream("other", upstream.url, ONCE) as other:
        with pytest.raises(httpx.ConnectError) as caught:
            await other.get("/a")
    assert "CERTIFICATE_VERIFY_FAILED" in caught.value.reason


@pytest.mark.parametrize("goodbye", [False, True])
async def test_a_connection_that_the_server_closed_while_idle_is_not_used(mutual, goodbye):
    upstream, context = mutual
    closed = threading.Semaphore(0)

    def answer_and_close(call):
        call.reply(1)
        try:
            call.connection.setblocking(False)
            call.connection.unwrap() if goodbye else call.connection.shutdown(socket.SHUT_RDWR)
        finally:
            closed.release()

    upstream.scripts["/a"] = answer_and_close
    async with open_upstream("bank", upstream.url, verify=context) as bank:
        for _ in range(20):
            assert await bank.post_json("/a", {}) == 1
            await anyio.to_thread.run_sync(closed.acquire)


async def test_a_hold_gathers_every_tls_record_that_has_arrived(mutual):
    async def read(reply):
        sizes = []
        while piece := await reply.receive():
            sizes.append(len(piece))
            reply.hold(0.1)
        return sizes

    def trickle(call):
        call.start()
        for _ in range(50):
            call.write(b"x")
            call.pause(0.001)
        call.end()

    upstream, context = mutual
    upstream.scripts["/a"] = trickle
    async with open_upstream("bank", upstream.url, verify=context) as bank:
        sizes = await bank.call("GET", "/a", read)
    assert sum(sizes) == 50
    assert len(sizes) < 25


@pytest.fixture
def names(monkeypatch):
    """`*.hangs.invalid` never answers, and `shop.invalid` has a dead address before its live one."""
    asked, over = [], threading.Event()
    look_up = socket.getaddrinfo

    def fake(host, *arguments, **options):
        if not str(host).endswith(".invalid"):
            return look_up(host, *arguments, **options)
        asked.append(host)
        if host == "shop.invalid":
            return [(socket.AF_INET, 0, 0, "", (ip, 0)) for ip in ("127.0.0.2", "127.0.0.1")]
        if host.endswith(".hangs.invalid"):
            over.wait()
        raise socket.gaierror("no such name")

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    yield asked
    over.set()


async def test_lookups_that_hang_hold_up_only_their_own_callers(upstream, names):
    async def hang(host):
        with pytest.raises(httpx.ConnectTimeout):
            await client.get(f"http://{host}.hangs.invalid", timeout=0.2)

    url = upstream.url.replace("127.0.0.1", "shop.invalid")
    async with open_upstream("shop", url, ONCE) as client:
        async with anyio.create_task_group() as group:
            for host in [*range(50)] * 2:
                group.start_soon(hang, f"n{host}")
        with takes(0):
            assert await client.get_json("/docs")
        with pytest.raises(UpstreamError) as caught:
            await client.get("http://unknown.invalid")
    assert "cannot look up unknown.invalid" in caught.value.reason
    assert len(names) == 52


async def test_an_upload_ends_when_the_server_closes(opened):
    async def endless():
        while True:
            yield b"x" * 65536

    async with opened() as client:
        with takes(0), suppress(httpx.ReadError, httpx.RemoteProtocolError):
            # A reset can overtake the server's answer to a method that it does not know.
            assert (await client.request("BREW", "/a", content=endless())).status_code == 501


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("127.0.0.0/8", "http://127.1.2.3:8000", True),
        ("127.0.0.0/8", "http://128.0.0.1", False),
        ("127.0.0.0/8", "http://shop.invalid", False),
        ("a.invalid, fd00::/8", "http://[fd00::1]", True),
        ("[::1]", "http://[::1]:80", True),
        ("10.0.0.1", "http://110.0.0.1", False),
        ("a.invalid,*", "http://shop.invalid", True),
        (".Shop.invalid", "http://shop.invalid", True),
        ("*.shop.invalid", "http://api.shop.invalid", True),
        ("shop.invalid", "http://workshop.invalid", False),
        ("shop.invalid:81", "http://shop.invalid:81", True),
        ("shop.invalid:81", "http://shop.invalid:82", False),
        ("https://shop.invalid", "http://shop.invalid", False),
    ],
)
def test_no_proxy(environment, monkeypatch, no_proxy, url, direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (Proxies().choose(httpx.URL(url)) is None) == direct


async def test_a_connection_that_we_asked_to_close_is_not_used_again(opened, upstream):
    upstream.scripts["/a"] = lambda call: (call.reply(1), call.hang())
    async with opened(headers={"connection": "close"}) as client:
        assert await client.post_json("/a", {}) == await client.post_json("/a", {}) == 1


async def test_errors_are_of_httpxs_kind_for_their_phase(opened):
    async def stalls():
        yield b"x"
        await anyio.sleep_forever()

    async with opened(ONCE) as client:
        with pytest.raises(httpx.WriteTimeout):
            await client.post("/a", content=stalls(), timeout=0.3)
        with pytest.raises(httpx.ConnectError):
            await client.get("http://shop.invalid:99999")


async def test_a_call_that_stops_half_way_closes_the_generator_of_its_body(opened):
    async def endless():
        while True:
            yield b"x" * 100_000

    body = endless()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with opened() as client:
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            with pytest.raises(httpx.WriteTimeout):
                await client.post(url, content=body, timeout=0.2)
    assert body.ag_frame is None


async def test_a_peer_that_never_makes_us_wait_cannot_keep_a_cancellation_off():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        stream = TcpStream(ours)
        with anyio.move_on_after(0.01) as scope:
            for _ in range(1_000_000):
                theirs.send(b"x")
                await stream.receive()
    assert scope.cancelled_caught
