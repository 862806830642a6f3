"""The same seeded calls through an upstream and a stock client: same wire, and same reply."""

import gzip
import io
import json
import random
import zlib

import httpx
import pytest

from my_service.kit import Policy, open_upstream

pytestmark = pytest.mark.anyio

OURS = {"x-request-id", "x-request-timeout-ms", "traceparent"}
TEXTS = ["", "a", "a b", "it's", "é☃😀", "x&y=z", "100%", "%2F", "a\\b|c", '"<>', "+;,", "%2e%2e"]
METHODS = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
CODINGS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-15),
    "gzip, deflate": lambda data: zlib.compress(gzip.compress(data, mtime=0)),
    "identity": bytes,
}


class Anything(dict):
    def __init__(self, script):
        self.script = script

    def get(self, path, default):
        return self.script


def make_request(seed):
    """Made afresh for each client, because files and iterators are used up."""
    dice = random.Random(seed)

    def text():
        return dice.choice(TEXTS)

    async def pieces(sizes):
        for size in sizes:
            yield b"p" * size

    fields = {"a": text(), "id": [text(), 2], "b": True, "n": None}
    choices = {
        "params": [fields, [("k", text()), ("k", text())], "raw=1"],
        "headers": [
            {"X-Mixed-Case": "Value", "x-empty": ""},
            [("X-Twice", "1"), ("X-Twice", "2")],
            {"Host": "elsewhere.invalid", "Accept": "text/plain", "X-Bytes": "é".encode("latin-1")},
        ],
        "auth": [("user", text()), httpx.DigestAuth("user", "password")],
        "follow_redirects": [True],
        "timeout": [20, None, httpx.Timeout(20, connect=10), httpx.Timeout(20, read=None)],
    }
    options = {name: dice.choice(each) for name, each in choices.items() if dice.random() < 0.5}
    bodies = [
        {},
        {"json": fields},
        {"data": fields},
        {"content": text()},
        {"content": dice.randbytes(300_000)},
        {"content": pieces([dice.choice([0, 1, 70_000]) for _ in range(4)])},
        {"content": pieces([2, 3]), "headers": {"Content-Length": "5"}},
        {
            "data": {"a": text()},
            "files": {"f": (text() or "f", io.BytesIO(dice.randbytes(100_000))), "g": b"g"},
            "headers": {"Content-Type": "multipart/form-data; boundary=fixed"},
        },
    ]
    url = f"/p{text()}/{text()}" + dice.choice(["", f"?q={text()}", "#part"])
    return dice.choice(METHODS), url, options | dice.choice(bodies)


def make_script(seed):
    def script(call):
        dice = random.Random(f"{seed} {call.path}")
        status = dice.choice([200, 200, 201, 204, 301, 302, 303, 304, 307, 401, 404, 409, 500, 599])
        document = json.dumps({"text": dice.choice(TEXTS) * dice.choice([1, 30_000])})
        body = document.encode(dice.choice(["utf-8", "utf-8-sig", "utf-16"]))
        lines = ["Set-Cookie: a=1; Domain=no.invalid", "X-Twice: 1", "x-twice:  2 ", "X-Empty:"]
        lines += dice.choice(
            [[], ["X-Long: " + "x" * 9000], ["X-Latin: \xe9"], ["X-Fold: a", " b"]]
        )
        if call.path != "/moved":
            lines.append("Location: /moved?from=here")
        if dice.random() < 0.5:
            coding = dice.choice(list(CODINGS))
            body = CODINGS[coding](body)
            lines.append(f"Content-Encoding: {coding}")
        framing = dice.choice(["length", "chunks", "both", "close"])
        if framing in ("length", "both"):
            lines.append(f"Content-Length: {len(body)}")
        if framing in ("chunks", "both"):
            lines.append("Transfer-Encoding: chunked")
            halves = body[: len(body) // 2], body[len(body) // 2 :]
            body = b"".join(b"%x;note=1\r\n%b\r\n" % (len(half), half) for half in halves)
            body += dice.choice([b"0\r\n\r\n", b"0\r\nX-Trailer: 1\r\n\r\n"])
        if framing == "close":
            lines.append("Connection: close")
        first = f"HTTP/1.1 {status}" + dice.choice([" Scripted", " Two Words", " ", ""])
        early = dice.choice(["", "", "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"])
        head = early + dice.choice(["\r\n", "\r\n", "\n"]).join([first, *lines, "", ""])
        has_body = call.method != "HEAD" and status not in (204, 304)
        call.send_raw(head.encode("latin-1") + body * has_body)
        if framing == "close":
            call.cut()

    return script


async def observe(client, upstream, seed):
    """What the server got, and what the caller got."""
    upstream.calls.clear()
    method, url, options = make_request(seed)
    hooked = []

    async def hook(message):
        hooked.append(str(message.url))

    client.event_hooks = {"request": [hook], "response": [hook]}
    try:
        if seed % 3 == 0:
            response = await client.request(method, url, **options)
            body = response.content, response.text, response.content and response.json()
        else:
            async with client.stream(method, url, **options) as response:
                pieces = response.aiter_raw(1000) if seed % 3 == 1 else response.aiter_bytes(1000)
                body = [piece async for piece in pieces]
        assert response.is_closed
        assert response.elapsed.total_seconds() > 0
        got = [body, response.status_code, response.reason_phrase, response.http_version]
        got += [response.headers.raw, response.url, [each.url for each in response.history]]
    except httpx.StreamConsumed:  # A 307 asked for a streamed body again.
        got = "consumed"
    wire = [
        (call.method, call.target, call.body, [h for h in call.header_lines if h[0] not in OURS])
        for call in upstream.calls.copy()
    ]
    return wire, got, hooked


async def test_the_wire_and_the_reply_are_those_of_a_stock_client(upstream):
    url, headers = f"{upstream.url}/v1", {"X-Key": "k", "Accept-Encoding": "gzip, deflate"}
    stock = httpx.AsyncClient(base_url=url, headers=headers, verify=False, trust_env=False)
    async with stock, open_upstream("shop", url, Policy(attempts=1), headers=headers) as ours:
        for seed in range(200):
            upstream.scripts = Anything(make_script(seed))
            expected = await observe(stock, upstream, seed)
            assert expected[0]
            observed = await observe(ours, upstream, seed)
            for mine, theirs in zip(observed, expected, strict=True):
                assert mine == theirs, f"seed {seed}"


async def test_the_helpers_encode_a_query_and_read_json_as_httpx_does(opened, upstream):
    async with opened() as client:
        for encoding in ("utf-8-sig", "utf-16"):
            upstream.scripts["/a"] = lambda call, as_=encoding: call.reply('"é"'.encode(as_))
            assert await client.get_json("/a", {"id": ["1", "2"], "b": True}) == "é"
    assert upstream.calls[0].target == "/a?id=1&id=2&b=true"


async def test_a_query_and_a_login_in_the_upstreams_url_go_with_every_call(upstream):
    url = upstream.url.replace("//", "//user:pass@") + "/?v=1"
    async with open_upstream("shop", url) as client:
        await client.get("/docs", params={"q": "x"})
        await client.get_json("/docs", {"q": "x"})
    sent = {(call.target, call.headers["authorization"]) for call in upstream.calls}
    assert sent == {("/docs?v=1&q=x", "Basic dXNlcjpwYXNz")}
