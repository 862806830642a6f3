"""Timeouts, budgets, failures and disconnects on the fan-out routes."""

import pytest

from my_service.demo.server import Call

from ..support.events import ending, read_events
from ..support.service import raw_request
from ..support.upstream import (
    after_all_arrive,
    answer_with,
    assert_no_further_calls,
    assert_released,
    quick_source,
    wait_for_calls,
)
from ..support.waiting import eventually, takes

SOURCES = ("/docs", "/news", "/wiki")
both_routes = pytest.mark.parametrize("path", ["/v1/search?q=x", "/v1/search/stream?q=x"])


def test_sources_are_asked_side_by_side_and_the_query_stays_text(serve, upstream):
    upstream.scripts = dict.fromkeys(SOURCES, after_all_arrive(upstream, 3, quick_source))
    query = "a&b=c #é\r\nx: %41+"
    results = {path[1:]: {"from": path[1:], "q": query} for path in SOURCES}
    reply = serve().get("/v1/search", params={"q": query}).json()
    assert reply == {"results": results, "errors": {}}


def test_a_result_is_streamed_as_it_lands_and_a_quiet_stream_gets_heartbeats(serve, upstream):
    upstream.scripts |= {"/news": Call.hang, "/wiki": Call.hang}
    with serve(heartbeat=0.3).stream("GET", "/v1/search/stream?q=x") as response:
        events = read_events(response)
        result = next(data for name, data in events if name == "result")
        assert result == {"source": "docs", "result": {"from": "docs", "q": "x"}}
        assert [next(events), next(events)] == [(":", None)] * 2


@both_routes
def test_a_dripping_source_hits_the_total_timeout(serve, upstream, path):
    upstream.scripts["/news"] = Call.drip
    service = serve(call_timeout=0.6)
    with takes(0.6):
        response = service.get(path)
    assert ending(response) == "call_timeout"
    assert "news timed out after 0.6 s" in response.text
    assert_released(upstream.calls_to("/news"))


@both_routes
def test_the_budget_ends_a_request_whose_calls_have_time_left(serve, upstream, path):
    upstream.scripts["/news"] = Call.hang
    service = serve(request_budget=0.6)
    with takes(0.6):
        assert ending(service.get(path)) == "budget_exceeded"
    assert_released(upstream.calls_to("/news"))


@both_routes
def test_one_failure_cancels_the_sources_that_hang(serve, upstream, path):
    upstream.scripts = dict.fromkeys(SOURCES, Call.hang)
    upstream.scripts["/news"] = after_all_arrive(upstream, 3, answer_with(400))
    service = serve()
    with takes(0):
        response = service.get(path)
    assert (response.status_code, ending(response)) == (502, "upstream_error")
    assert_released(upstream.calls_to("/docs") + upstream.calls_to("/wiki"))


def test_sources_that_fail_together_are_an_upstream_error(serve):
    service = serve(sources=dict.fromkeys("abc", "http://127.0.0.1:1/"), max_attempts=1)
    for _ in range(20):
        response = service.get("/v1/search?q=x")
        assert ending(response) == "upstream_error"
        assert "127.0.0.1" not in response.text


def test_partial_keeps_what_worked(serve, upstream):
    upstream.scripts |= {"/news": Call.hang, "/wiki": lambda call: call.reply(b"<html>")}
    reply = serve(call_timeout=0.6).get("/v1/search?q=x&partial=true").json()
    assert list(reply["results"]) == ["docs"]
    assert reply["errors"] == {"news": "call_timeout", "wiki": "upstream_error"}


@both_routes
def test_a_client_that_leaves_releases_every_source(serve, upstream, path):
    upstream.scripts = dict.fromkeys(SOURCES, Call.hang)
    service = serve()
    with service.connect(raw_request(path)):
        wait_for_calls(upstream, 3)
    assert_released(upstream.calls)
    assert_no_further_calls(upstream)
    assert eventually(lambda: service.lines("request"))[0]["outcome"] == "client_left"


def test_a_bad_request_gets_a_problem_that_does_not_echo_it(serve):
    service = serve()
    response = service.get("/v1/search?q=x&partial=private-text")
    assert (response.status_code, ending(response)) == (422, "invalid_request")
    assert "partial" in response.text
    assert "private-text" not in response.text
    assert ending(service.get("/nowhere")) == "not_found"
    assert ending(service.post("/v1/search")) == "invalid_request"
