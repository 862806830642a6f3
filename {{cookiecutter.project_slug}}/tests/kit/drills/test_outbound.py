"""What an upstream can send back, and how it is reached: TLS and proxies."""

import gzip
import select
import socket
import time
import zlib
from contextlib import suppress

import httpx
import pytest

from my_service.demo.server import Call, PracticeUpstream
from my_service.kit.upstream.reply import Reply

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.tls import secure_upstream
from ..support.upstream import answer_with, assert_released, quick_source
from ..support.waiting import eventually, takes

SEARCH = "/v1/search?q=x"
GZIP = {"content-encoding": "gzip"}


def endless(call, compressor=None):
    call.start(GZIP if compressor else {})
    while True:
        data = b" " * (40_000_000 if compressor else 65536)
        call.write(
            compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH) if compressor else data
        )


@pytest.mark.parametrize("compressed", [False, True])
def test_an_endless_reply_is_an_error_in_bounded_memory(serve, upstream, compressed):
    upstream.scripts["/news"] = lambda call: endless(
        call, compressed and zlib.compressobj(wbits=31)
    )
    service = serve(max_body_bytes=1_000_000)
    before = service.process.memory_info().rss
    assert "more than 1000000 bytes" in service.get(SEARCH).json()["detail"]
    assert service.process.memory_info().rss - before < 25_000_000
    assert_released(upstream.calls_to("/news"), within=3)


def test_an_ordinary_compressed_reply_is_read(serve, upstream):
    text = "abc" * 100_000
    upstream.scripts["/news"] = lambda call: call.reply(
        gzip.compress(f'"{text}"'.encode()), 200, GZIP
    )
    assert serve().get(SEARCH).json()["results"]["news"] == text


@pytest.mark.parametrize("piece", [1, 7, 100_000])
def test_every_member_of_a_gzip_reply_is_read_and_a_cut_one_is_an_error(serve, upstream, piece):
    def send(body):
        def script(call):
            call.start(GZIP)
            for start in range(0, len(body), piece):
                call.write(body[start : start + piece])
            call.end()

        upstream.scripts["/news"] = script
        return service.get(SEARCH)

    service, body = serve(), b"".join(map(gzip.compress, [b"12", b"", b"34"]))
    assert send(body).json()["results"]["news"] == 1234
    for damaged in (body[:-1], body[:-8], body[:25], body + b"junk"):
        assert ending(send(damaged)) == "upstream_error"


def add_a_route_with_its_own_credentials():
    @router.get("/as-user")
    async def as_user(sources: Sources):
        headers = {"Authorization": "Bearer s3/cr3t", "Cookie": "id=hunter2; theme=dark"}
        await sources["docs"].call("GET", "", Reply.read, headers=headers, params={"k": "tok3n"})


def test_an_echo_of_one_calls_credentials_is_not_logged(serve, upstream):
    echo = rb'{"error": "rejected s3/cr3t, s3\/cr3t, hunter2 and tok3n"}'
    upstream.scripts["/docs"] = lambda call: call.reply(echo, 401)
    service = serve(add_a_route_with_its_own_credentials)
    service.get("/as-user")
    [line] = eventually(lambda: service.lines("docs answered 401"))
    assert line["reason"] == '{"error": "rejected ***, ***, *** and ***"}'


def test_nonsense_from_an_upstream_is_an_upstream_error(serve, upstream):
    service = serve(max_attempts=1)
    for script in (
        lambda call: call.send_raw(b"SSH-2.0\r\n\r\n"),
        lambda call: (call.start(), call.pause(0.1), call.send_raw(b"zz\r\n"), call.cut()),
        lambda call: (call.start(), call.write(b"12"), call.cut()),
        lambda call: call.reply(b"NaN"),
        lambda call: call.reply(b"[" * 100_000 + b"]" * 100_000),
        lambda call: call.reply(b"not gzip", 200, GZIP),
    ):
        upstream.scripts["/news"] = script
        assert ending(service.get(SEARCH)) == "upstream_error"


def test_a_cookie_is_never_sent_back(serve, upstream):
    upstream.scripts["/news"] = answer_with(200, {"set-cookie": "user=a; Path=/"})
    service = serve(sources={"news": upstream.url.replace("127.0.0.1", "localhost") + "/news"})
    assert service.get(SEARCH).status_code == service.get(SEARCH).status_code == 200
    assert ["cookie" in call.headers for call in upstream.calls] == [False, False]


def test_tls_is_verified(serve, tmp_path):
    with secure_upstream({"/a": quick_source}, tmp_path) as (secure, trusted):
        wrong_name = secure.url.replace("127.0.0.1", "localhost")
        service = serve(env=trusted, sources={"a": f"{secure.url}/a", "b": f"{wrong_name}/a"})
        reply = service.get(f"{SEARCH}&partial=true").json()
        assert (list(reply["results"]), reply["errors"]) == (["a"], {"b": "upstream_error"})
        assert ending(serve(sources={"a": f"{secure.url}/a"}).get(SEARCH)) == "upstream_error"


def test_the_standard_proxy_variables_work(serve, upstream):
    proxy = PracticeUpstream({"/docs": quick_source})
    with proxy.running():
        address = proxy.url.replace("//", "//user:pass@")
        sources = {
            "plain": f"{upstream.url}/docs",
            "tunnel": upstream.url.replace("http", "https"),
            "direct": upstream.url.replace("127.0.0.1", "localhost") + "/wiki",
        }
        env = {"HTTP_PROXY": address, "https_proxy": address, "NO_PROXY": "other, localhost"}
        reply = serve(env=env, sources=sources, max_attempts=1).get(f"{SEARCH}&partial=true")
    assert list(reply.json()["results"]) == ["plain", "direct"]
    targets = {f"{upstream.url}/docs?q=x", upstream.url.removeprefix("http://")}
    assert {call.target for call in proxy.calls} == targets
    assert {call.headers["proxy-authorization"] for call in proxy.calls} == {"Basic dXNlcjpwYXNz"}
    assert [call.path for call in upstream.calls] == ["/wiki"]


def test_a_transports_error_is_logged_without_the_proxys_password_or_the_path(serve, upstream):
    upstream.scripts["/hook/path-secret"] = lambda call: call.send_raw(b"nonsense\r\n\r\n")
    sources = {"a": "https://localhost:1/", "b": f"{upstream.url}/hook/path-secret"}
    env = {"HTTPS_PROXY": upstream.url.replace("//", "//user:pass@")}
    service = serve(env=env, sources=sources, max_attempts=1)
    service.get(f"{SEARCH}&partial=true")
    assert "404" in eventually(lambda: service.lines("a did not answer"))[0]["reason"]
    eventually(lambda: service.lines("b did not answer"))
    assert not any(secret in service.log for secret in ("dXNlcjpw", "pass@", "path-secret"))


def test_no_content_is_not_an_error_and_a_stream_holds_only_valid_json(serve, upstream):
    upstream.scripts["/news"] = lambda call: call.reply(b"", 204)
    upstream.scripts["/docs"] = lambda call: call.reply(b"1e999")
    assert serve().get("/v1/search/stream?q=x").text.count('"result":null') == 2


def tunnel(call):
    host, port = call.target.split(":")
    with socket.create_connection((host, int(port))) as server, suppress(OSError):
        call.send_raw(b"HTTP/1.1 200 OK\r\n\r\n")
        other = {server: call.connection, call.connection: server}
        while True:
            ready = select.select(list(other), [], [])[0][0]
            if not (data := ready.recv(65536)):
                call.cut()
            other[ready].sendall(data)


@pytest.mark.parametrize("proxied", [False, True])
def test_a_large_tls_reply_is_whole_when_the_server_closes_after_it(
    serve, upstream, tmp_path, proxied
):
    text = "x" * 3_000_000
    script = {"/a": lambda call: (call.reply(text, 200, {"connection": "close"}), call.cut())}
    with secure_upstream(script, tmp_path) as (secure, env):
        upstream.scripts[secure.url.removeprefix("https://")] = tunnel
        env |= {"HTTPS_PROXY": upstream.url} if proxied else {}
        service = serve(env=env, sources={"a": f"{secure.url}/a"}, max_attempts=1)
        for _ in range(5):
            assert len(service.get(SEARCH).json()["results"]["a"]) == len(text)
    assert len(upstream.calls) == 5 * proxied


def add_routes_that_let_httpx_errors_out():
    @router.get("/refused")
    async def refused(sources: Sources):
        (await sources["docs"].post("/pay", data={"card": "4242"})).raise_for_status()

    @router.get("/stock")
    async def stock(url: str):
        async with httpx.AsyncClient(verify=False) as client:
            await client.get(url)

    @router.get("/bug")
    async def bug(sources: Sources):
        try:
            await refused(sources)
        except httpx.HTTPError as error:
            raise KeyError from error


def test_an_httpx_error_that_leaves_a_route_is_an_upstream_error(serve, upstream):
    upstream.scripts["/docs/pay"] = lambda call: call.reply(b"no such card: 4242", 402)
    upstream.scripts["/path-secret"] = Call.cut
    service = serve(add_routes_that_let_httpx_errors_out)
    assert service.get("/refused").json()["detail"] == "docs answered 402"
    assert ending(service.get(f"/stock?url={upstream.url}/path-secret")) == "upstream_error"
    eventually(lambda: service.lines("an upstream did not answer"))
    assert service.lines("docs answered 402")[0]["reason"] == "no such card: ***"
    assert "Traceback" not in service.log
    service.expect_traceback = True
    assert ending(service.get("/bug")) == "internal"


def make_lookups_hang():
    socket.getaddrinfo = lambda *arguments, **options: time.sleep(60)


def test_a_lookup_that_hangs_does_not_delay_the_exit(serve):
    service = serve(make_lookups_hang, sources={"a": "http://a.invalid"}, call_timeout=0.1)
    assert ending(service.get(SEARCH)) == "call_timeout"
    with takes(0):
        service.signal()
        assert service.wait() == 0
