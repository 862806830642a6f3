"""Copied into a generated project, to drill a recipe that replaces the loop."""

import pytest
from acme_agent.agent.tools import Context, tool
from acme_agent.demo import model
from acme_agent.demo.server import Call

from .kit.agent.chat import QUESTION, STREAMED, one_token_then, results, search, tools_then_report
from .kit.agent.dialects import speaking
from .kit.agent.refunds import hold_refunds, refund_then, refunds, say_ok
from .kit.support.events import ending, read_events
from .kit.support.service import raw_request
from .kit.support.upstream import assert_released
from .kit.support.waiting import eventually

ENV = {"ALLOW_BLOCKING_CALLS": "1"}  # The frameworks read files as they start.


@pytest.fixture
def backend():
    return "asyncio"


def test_the_prompt_the_events_the_options_and_the_settings_are_kept(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"), search("news"))
    service = serve(env=ENV, max_steps=2, max_tool_calls=1, model_options={"seed": 7})
    response = service.post("/v1/chat", json=STREAMED)
    names = [name for name, _ in read_events(response)]
    assert names == ["tool_call"] * 2 + ["tool_result"] * 2 + ["token", "done"]
    assert ["docs" in results(upstream)[0], "not run" in results(upstream)[1]] == [True, True]
    assert upstream.calls[-1].json["messages"][0]["content"].startswith("You are a helpful")

    upstream.scripts[model.PATH] = speaking("Gemini")
    reply = service.post("/v1/chat/completions", json=QUESTION | {"top_p": 0.5}).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]) == ("ok", 30)
    assert {"top_p": 0.5, "seed": 7}.items() <= upstream.calls[-1].json.items()
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [search("docs")])
    assert ending(service.post("/v1/chat", json=QUESTION)) == "step_limit"

    upstream.scripts |= {model.PATH: tools_then_report(search("news")), "/news": Call.hang}
    upstream.calls.clear()
    with service.connect(raw_request("/v1/chat", STREAMED)):
        eventually(lambda: upstream.calls_to("/news"))
    assert_released(upstream.calls_to("/news"))


@pytest.mark.parametrize("end", ["budget_exceeded", "shutting_down", "client_left"])
def test_it_stops(serve, upstream, end):
    upstream.scripts[model.PATH] = one_token_then(Call.hang)
    service = serve(env=ENV, request_budget=2 if end == "budget_exceeded" else 60)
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
    assert not refund.hung_up.wait(1.5)
    go.set()
    assert eventually(lambda: service.lines("tool"))[0]["outcome"] == "done"
    assert len(upstream.calls) == 2
