import email.utils
import time

import pytest

from my_service.demo.server import Call

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.upstream import answer_with, in_turn, quick_source
from ..support.waiting import takes

SEARCH = "/v1/search?q=x"


@pytest.mark.parametrize(("status", "attempts"), [(503, 4), (429, 4), (404, 1), (302, 1)])
def test_only_transient_statuses_are_retried(serve, upstream, status, attempts):
    upstream.scripts["/news"] = answer_with(status)
    service = serve(max_attempts=4)
    assert ending(service.get(SEARCH)) == "upstream_error"
    assert len(upstream.calls_to("/news")) == attempts
    assert service.metric("app_upstream_retries_total", upstream="news") == attempts - 1


def test_waits_are_jittered(serve, upstream):
    upstream.scripts["/news"] = answer_with(503)
    service = serve(max_attempts=2)
    for _ in range(12):
        service.get(SEARCH)
    times = [call.began for call in upstream.calls_to("/news")]
    waits = [second - first for first, second in zip(times[::2], times[1::2], strict=True)]
    assert min(waits) > 0.02
    assert max(waits) - min(waits) > 0.015


def test_retry_after_is_honoured_and_a_cut_connection_is_retried(serve, upstream):
    upstream.scripts["/news"] = in_turn(
        answer_with(429, {"retry-after": "1"}), Call.cut, quick_source
    )
    assert serve().get(SEARCH).status_code == 200
    first, second, _ = upstream.calls_to("/news")
    assert second.began - first.began >= 1


def test_a_retry_after_beyond_the_budget_fails_at_once(serve, upstream):
    service = serve(request_budget=5)
    for value in ("30", email.utils.formatdate(time.time() + 30, usegmt=True)):
        upstream.scripts["/news"] = answer_with(503, {"retry-after": value})
        with takes(0):
            assert ending(service.get(SEARCH)) == "upstream_error"
    assert len(upstream.calls_to("/news")) == 2


def add_routes():
    @router.get("/pay")
    async def pay(sources: Sources, method: str):
        await sources["docs"].get_json()  # Many clients replay on a connection that was reused.
        await sources["docs"].call(method, "pay", lambda reply: reply.read())


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_a_call_with_side_effects_is_never_replayed(serve, upstream, method):
    upstream.scripts["/docs/pay"] = Call.cut
    assert ending(serve(add_routes).get(f"/pay?method={method}")) == "upstream_error"
    assert len(upstream.calls_to("/docs/pay")) == 1


def test_a_failing_upstream_does_not_get_a_multiple_of_its_load(serve, upstream):
    upstream.scripts["/news"] = answer_with(503)
    service = serve(sources={"news": f"{upstream.url}/news"})
    for _ in range(200):
        service.get(SEARCH)
    assert 220 <= len(upstream.calls) < 280
