"""Copied into a generated project, to drill the pydantic-ai recipe."""

import pytest
from acme_agent.agent.tools import Context, tool
from acme_agent.demo import model
from acme_agent.demo.server import Call

from .kit.agent.chat import STREAMED, one_token_then, results, search, text_of, tools_then_report
from .kit.agent.refunds import hold_refunds, refund_then, refunds, say_ok
from .kit.support.events import ending, read_events
from .kit.support.service import raw_request
from .kit.support.upstream import assert_released
from .kit.support.waiting import eventually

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


def add_refund():
    @tool()
    async def refund(context: Context, order: str):
        """Refund an order."""
        return await context.sources["docs"].post_json("refund", order)


def test_a_side_effect_runs_to_its_end(serve, upstream):
    upstream.scripts[model.PATH] = refund_then(say_ok)
    go, service = hold_refunds(upstream), serve(add_refund, env=ENV)
    with service.connect(raw_request("/v1/chat", STREAMED)):
        [refund] = eventually(lambda: refunds(upstream))
    assert not refund.hung_up.wait(2.5)
    go.set()
    assert eventually(lambda: service.lines("tool"))[0]["outcome"] == "done"
    assert len(upstream.calls) == 2
