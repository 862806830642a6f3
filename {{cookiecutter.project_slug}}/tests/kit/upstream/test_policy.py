"""What an upstream adds to httpx, for httpx's own methods and for the helpers alike."""

import gzip
import io
import tracemalloc
from contextlib import aclosing

import anyio
import httpx
import pytest

from my_service.demo.server import Call, PracticeUpstream
from my_service.kit import CallTimeout, Policy, UpstreamError, budget, open_upstream, request_id
from my_service.kit.concurrency.deadlines import paused_call_timeouts

from ..support.upstream import answer_with, assert_released, in_turn, quick_source
from ..support.waiting import takes

pytestmark = [
    pytest.mark.anyio,
    # httpx does not close its own nested generators when a reply is abandoned.
    pytest.mark.filterwarnings("ignore:.*Async generator 'httpx"),
]


async def buffered(client, **options):
    return (await client.get("/a", **options)).content


async def streamed(client, **options):
    async with client.stream("GET", "/a", **options) as response:
        return b"".join([piece async for piece in response.aiter_bytes()])


async def read_from_a_stream(client):
    async with client.stream("GET", "/a") as response:
        return await response.aread()


async def lines(client):
    async with client.stream("GET", "/a") as response:
        return [line async for line in response.aiter_lines()]


async def helper(client):
    return await client.get_json("/a")


async def helper_with_auth(client):
    client.auth = ("user", "password")
    return await client.get_json("/a")


WAYS = [buffered, streamed, helper, helper_with_auth]


async def released(calls):
    await anyio.to_thread.run_sync(assert_released, calls)


@pytest.mark.parametrize("way", WAYS)
async def test_the_timeout_is_a_total_and_is_both_kinds_of_error(opened, upstream, way):
    upstream.scripts["/a"] = Call.drip
    async with opened(Policy(timeout=0.2)) as client:
        with takes(0.2), pytest.raises(httpx.ReadTimeout, match="shop timed out") as caught:
            await way(client)
        assert isinstance(caught.value, CallTimeout)
        await released(upstream.calls)
    assert len(upstream.calls) == 1


@pytest.mark.parametrize("way", [buffered, streamed])
async def test_a_calls_own_timeout_replaces_the_policys(opened, upstream, way):
    upstream.scripts["/a"] = lambda call: (call.pause(0.2), call.reply(1))
    async with opened(Policy(timeout=0.05)) as client:
        assert await way(client, timeout=5) == await way(client, timeout=None) == b"1"
        with pytest.raises(httpx.ReadTimeout, match=r"after 0\.02 s"):
            await way(client, timeout=httpx.Timeout(5, read=0.02))
    assert 4000 < int(upstream.calls[0].headers["x-request-timeout-ms"]) <= 5000


async def test_an_open_stream_holds_no_cancel_scope_and_is_closed_when_overdue(opened, upstream):
    upstream.scripts["/a"] = Call.drip
    async with opened(Policy(max_connections=1)) as client:
        forgotten = await client.send(client.build_request("GET", "/a", timeout=0.5), stream=True)
        with pytest.raises(httpx.PoolTimeout):
            await client.get("/docs", timeout=0.01)
        await anyio.sleep(0.5)
        assert await client.get_json("/docs")
        await released(upstream.calls_to("/a"))
        with pytest.raises(CallTimeout):
            await forgotten.aread()


async def test_a_streams_clock_stops_while_our_own_client_is_slow(opened, upstream):
    upstream.scripts["/a"] = lambda call: call.reply(b"x" * 1_000_000)
    async with opened() as client, client.stream("GET", "/a", timeout=0.5) as response:
        with paused_call_timeouts():
            await anyio.sleep(0.6)
        assert len(await response.aread()) == 1_000_000


async def test_closing_a_streams_iterator_releases_the_upstream(opened, upstream):
    upstream.scripts["/a"] = Call.drip
    async with opened() as client:
        response = await client.send(client.build_request("GET", "/a"), stream=True)
        async with aclosing(response.aiter_bytes()) as pieces:
            await anext(pieces)
        await released(upstream.calls)


@pytest.mark.parametrize("way", [buffered, read_from_a_stream, lines, helper, helper_with_auth])
async def test_whatever_collects_a_reply_has_a_limit(opened, upstream, way):
    bomb = gzip.compress(b" " * 2_000_000)
    upstream.scripts["/a"] = lambda call: call.reply(bomb, 200, {"content-encoding": "gzip"})
    async with opened(Policy(max_bytes=100_000)) as client:
        with pytest.raises(UpstreamError, match="more than 100000 bytes") as caught:
            await way(client)
    assert isinstance(caught.value, httpx.HTTPError)


async def test_a_stream_has_no_limit_and_inflates_in_flat_memory(opened, upstream):
    body = gzip.compress(b"x" * 9_999 + b"\n") * 4000
    upstream.scripts["/a"] = lambda call: call.reply(body, 200, {"content-encoding": "gzip"})
    bomb = gzip.compress(b" " * 40_000_000, 1)
    upstream.scripts["/b"] = lambda call: call.reply(bomb, 200, {"content-encoding": "gzip"})
    async with opened(Policy(max_bytes=20_000)) as client:
        assert len(await lines(client)) == 4000
        tracemalloc.start()
        try:
            async with client.stream("GET", "/b") as response:
                assert sum([len(piece) async for piece in response.aiter_bytes()]) == 40_000_000
            assert tracemalloc.get_traced_memory()[1] < 3_000_000
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("way", WAYS)
async def test_a_passing_failure_is_retried_and_the_deadline_and_id_go_along(opened, upstream, way):
    refusal = answer_with([408, 520, 524, 529][WAYS.index(way)], {"retry-after-ms": "200"})
    upstream.scripts["/a"] = in_turn(refusal, Call.cut, answer_with(200))
    request_id.set("the-id")
    async with opened(Policy(max_connections=1)) as client:
        with budget(5, "the test"):
            assert await way(client)
    first, second, last = upstream.calls
    assert second.began - first.began >= 0.2
    assert last.headers["x-request-id"] == "the-id"
    assert int(last.headers["x-request-timeout-ms"]) < int(first.headers["x-request-timeout-ms"])


@pytest.mark.parametrize("way", [buffered, streamed])
async def test_the_last_refusal_is_returned_whole_and_a_hopeless_one_at_once(opened, upstream, way):
    async with opened(Policy(attempts=2)) as client:
        for body, headers, attempts in [
            (b"busy" * 50_000, {}, 2),
            (b'{"error": {"code": "insufficient_quota"}}', {}, 1),
            (b"no", {"x-should-retry": "false"}, 1),
        ]:
            upstream.calls.clear()
            upstream.scripts["/a"] = lambda call, b=body, h=headers: call.reply(b, 429, h)
            assert await way(client) == body
            with pytest.raises(UpstreamError, match="answered 429"):
                await helper(client)
            assert len(upstream.calls) == 2 * attempts


async def test_only_a_safe_or_marked_call_with_a_body_that_can_be_replayed_is_retried(
    opened, upstream
):
    async def pieces():
        yield b"once"

    upstream.scripts["/a"] = answer_with(503)
    marked = {"extensions": {"repeatable": True}}
    async with opened(Policy(attempts=2)) as client:
        for method, options, attempts in [
            ("POST", {"json": 1}, 1),
            ("PUT", {"json": 1}, 1),
            ("DELETE", {}, 1),
            ("GET", {"extensions": {"repeatable": False}}, 1),
            ("GET", {"content": pieces()}, 1),
            ("POST", {"content": pieces(), "headers": {"content-length": "4"}, **marked}, 1),
            ("POST", {"data": {"a": 1}, **marked}, 2),
            ("POST", {"files": {"f": io.BytesIO(b"file")}, **marked}, 2),
        ]:
            upstream.calls.clear()
            assert (await client.request(method, "/a", **options)).status_code == 503
            assert [call.body for call in upstream.calls] == [upstream.calls[0].body] * attempts


@pytest.fixture
def other(upstream):
    other = PracticeUpstream({"/b": answer_with(307, {"location": f"{upstream.url}/docs"})})
    with other.running():
        yield other


@pytest.mark.parametrize("way", WAYS)
async def test_a_redirect_to_another_origin_carries_no_credentials(other, opened, upstream, way):
    upstream.scripts["/a"] = answer_with(302, {"location": "/same"})
    upstream.scripts["/same"] = answer_with(307, {"location": f"{other.url}/b"})
    secrets = {"authorization": "Bearer a", "x-api-key": "b", "cookie": "c=d"}
    async with opened(headers=secrets, follow_redirects=True) as client:
        assert await way(client)
    assert upstream.calls_to("/same")[0].headers["x-api-key"] == "b"
    for call in (other.calls[0], upstream.calls_to("/docs")[0]):
        assert not secrets.keys() & call.headers.keys()


async def test_only_cookies_that_the_owner_sets_are_sent(opened, upstream):
    upstream.scripts["/a"] = answer_with(200, {"set-cookie": "user=a"})
    async with opened() as client:
        client.cookies = {"ours": "1"}
        assert (await client.get("/a")).cookies["user"] == "a"
        await buffered(client)
        await helper(client)
    assert [call.headers["cookie"] for call in upstream.calls] == ["ours=1"] * 3


async def test_the_helpers_go_through_auth_and_hooks(opened, upstream):
    class Renew(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                request.headers["authorization"] = "renewed"
                yield request

    async def record(response):
        seen.append((response.status_code, await response.aread()))

    seen = []
    upstream.scripts["/a"] = in_turn(answer_with(401), lambda call: call.reply(call.json))
    options = {"auth": Renew(), "event_hooks": {"response": [record]}}
    async with opened(Policy(max_connections=1), **options) as client:
        assert await client.post_json("/a", [1]) == [1]
    assert seen == [(401, b'{"error": "scripted"}'), (200, b"[1]")]
    with pytest.raises(RuntimeError, match="closed"):
        await client.get_json()


async def test_an_error_in_the_requests_body_is_the_callers_and_the_body_is_not_ended(
    opened, upstream
):
    async def failing():
        yield b"half"
        raise FileNotFoundError("ours")

    async with opened(Policy(max_connections=1)) as client:
        with pytest.raises(FileNotFoundError, match="ours"):
            await client.post("/a", content=failing())
        await client.get("/docs")
    assert [call.path for call in upstream.calls] == ["/docs"]


class AlwaysReady(httpx.AsyncByteStream):
    async def __aiter__(self):
        while True:
            yield b" "


@pytest.mark.parametrize("way", WAYS)
async def test_the_policy_holds_on_another_transport_that_never_has_to_wait(way):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, stream=AlwaysReady()))
    policy = Policy(timeout=0.05)
    async with open_upstream("shop", "http://shop.invalid", policy, transport=transport) as client:
        with takes(0.05), pytest.raises(CallTimeout):
            await way(client)


async def test_cancellations_at_any_moment_cost_a_tiny_pool_nothing(opened, upstream):
    async def cancel_after(seconds, way):
        with anyio.move_on_after(seconds):
            await way(client)

    upstream.scripts["/a"] = quick_source
    async with opened(Policy(max_connections=2)) as client:
        for turn in range(100):
            async with anyio.create_task_group() as group:
                for way in (buffered, streamed, helper):
                    group.start_soon(cancel_after, turn / 25_000, way)
        upstream.scripts["/a"] = Call.drip
        async with client.stream("GET", "/a"):
            assert (await client.get("/docs", params={"q": "mine"})).json()["q"] == "mine"


async def test_an_auth_flow_may_make_a_new_request(opened, upstream):
    class Sign(httpx.Auth):
        def auth_flow(self, request):
            url = request.url.copy_add_param("signature", "1")
            yield httpx.Request(request.method, url, headers=request.headers)

    upstream.scripts |= {"/a": lambda call: call.reply("x" * 2000), "/b": answer_with(503)}
    async with opened(Policy(max_bytes=1000), auth=Sign()) as client:
        assert await client.get_json("/docs")
        assert len(await streamed(client)) == 2002
        await client.get("/b", extensions={"repeatable": False})
    assert len(upstream.calls_to("/b")) == 1


async def test_a_stream_gets_a_refusals_status_without_waiting_for_its_body(opened, upstream):
    head = b"HTTP/1.1 503 Busy\r\ncontent-length: 9\r\n\r\n"
    quota = gzip.compress(b"insufficient_quota")
    upstream.scripts["/b"] = lambda call: (call.send_raw(head), call.hang())
    upstream.scripts["/a"] = lambda call: call.reply(
        quota + b"\0", 429, {"content-encoding": "gzip"}
    )
    async with opened(Policy(attempts=2, max_connections=1)) as client:
        async with client.stream("GET", "/b") as response:
            assert response.status_code == 503
        assert await streamed(client) == b"insufficient_quota"
    assert [call.path for call in upstream.calls] == ["/b", "/b", "/a"]


async def test_a_helper_raises_an_upstream_error_whatever_a_hook_does(opened, upstream):
    async def insist(response):
        response.raise_for_status()

    async with opened(event_hooks={"response": [insist]}) as client:
        client.params = {"key": "secret", "v": "1"}
        with pytest.raises(UpstreamError, match=r"^shop answered 404$"):
            await client.get_json("/missing", {"v": "2"})
    assert upstream.calls[0].target == "/missing?key=secret&v=2"


async def test_a_request_that_is_sent_again_elsewhere_is_not_a_redirect(other, opened):
    async with opened(headers={"x-api-key": "k"}) as client:
        request = client.build_request("GET", "/docs")
        await client.send(request)
        request.url = httpx.URL(f"{other.url}/b")
        await client.send(request)
    assert other.calls[0].headers["x-api-key"] == "k"
