"""Copied into a generated project, to drill the pydantic-ai recipe."""

import pytest
from acme_agent.demo import model
from acme_agent.demo.server import Call

from .agent.chat import STREAMED, one_token_then, results, search, text_of, tools_then_report
from .support.events import ending, read_events
from .support.upstream import assert_released

ENV = {"ALLOW_BLOCKING_CALLS": "1"}  # The openai SDK reads files as it starts.


@pytest.fixture
def backend():
    return "asyncio"


def test_it_answers_with_a_tool(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    response = serve(env=ENV).post("/v1/chat", json=STREAMED)
    assert (text_of(response), ending(response)) == ("ok", "done")
    assert "docs" in results(upstream)[0]


@pytest.mark.parametrize("end", ["budget_exceeded", "shutting_down", "client_left"])
def test_it_stops(serve, upstream, end):
    upstream.scripts[model.PATH] = one_token_then(Call.hang)
    service = serve(env=ENV, request_budget=5 if end == "budget_exceeded" else 60)
    with service.stream("POST", "/v1/chat", json=STREAMED) as response:
        events = read_events(response)
        assert next(events) == ("token", {"text": "one"})
        if end == "shutting_down":
            service.signal()
        if end != "client_left":
            assert next(events)[1]["code"] == end
    assert_released(upstream.calls)
    assert end != "shutting_down" or service.wait() == 0
