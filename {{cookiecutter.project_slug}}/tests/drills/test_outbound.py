"""What an upstream can send back, and how it is reached: TLS and proxies."""

import gzip
import ssl
import zlib

import pytest
import trustme

from my_service.demo.server import PracticeUpstream

from ..support.events import ending
from ..support.upstream import answer_with, assert_released, quick_source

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
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trusted = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    secure = PracticeUpstream({"/a": quick_source}, context)
    with secure.running():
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
