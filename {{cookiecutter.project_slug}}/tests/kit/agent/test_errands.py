"""Who is asking, progress, the token cap, and an agent as a tool."""

from dataclasses import replace

import anyio
import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.agent import answer_of
from my_service.kit.runtime.environment import SettingsError, as_variables, load_settings

from ..fixture import app as app_module
from ..fixture.resources import Settings
from ..fixture.tools import Context, tool
from ..support.events import ending, read_events
from ..support.service import raw_request
from ..support.upstream import assert_released, in_turn, quick_source, wait_for_calls
from .chat import QUESTION, STREAMED, results, search, tools_then_report
from .refunds import REFUND, add_refund, ask_first, refunds, say_ok

RESEARCH = ("research", {"question": "Why?"})


def add_whoami():
    @tool()
    def whoami(context: Context):
        """Say who is asking."""
        anyio.from_thread.run(context.progress, "looking")
        return context.caller

    @tool()
    async def chatter(context: Context):
        """Report a lot, and then refund."""
        await context.sources["docs"].get_json()
        for _ in range(30):
            await context.progress("x" * 1_000_000)
        return await context.sources["docs"].post_json("refund", "7")


def add_a_researcher(add_tools=ask_first):
    add_tools()
    open_agent = app_module.open_agent

    async def open_both(*arguments):
        loop = await open_agent(*arguments)
        researcher = replace(loop, system_prompt="Research.")

        @tool(repeatable=True)
        async def research(question: str):
            """Ask another agent."""
            return await answer_of(researcher, question)

        return loop

    app_module.open_agent = open_both


def add_a_researcher_who_refunds():
    add_a_researcher(add_refund)


def asks_for(*calls):
    return lambda call: model.ask_for(call, calls, text="Let me see.")


def test_a_tool_knows_its_caller_and_reports_progress_even_to_nobody(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(("whoami", {}))
    service = serve(add_whoami, callers={"ann": ["a1", "a2"], "bob": ["b"]})
    for key, name in [("a2", "ann"), ("b", "bob")]:
        reply = service.post("/v1/chat", json=STREAMED, headers={"authorization": f"Bearer {key}"})
        assert list(read_events(reply))[1] == ("progress", {"id": "c0", "text": "looking"})
        assert results(upstream) == [name]
    assert service.post("/v1/chat", json=QUESTION).status_code == 401

    upstream.scripts |= {model.PATH: asks_for(("chatter", {})), "/docs/refund": quick_source}
    upstream.scripts["/docs"] = lambda call: (call.pause(0.2), quick_source(call))
    with service.connect(raw_request("/v1/chat", STREAMED, authorization="Bearer b")):
        wait_for_calls(upstream, 1, "/docs")
    wait_for_calls(upstream, 1, "/docs/refund")


@pytest.mark.parametrize(
    "value", ["{}", '{"hunter2": "shop"}', '{"a": ["hunter2"], "b": ["hunter2"]}', '{"": ["k"]}']
)
def test_a_mistake_in_the_callers_is_named_and_quotes_no_key(app_settings, value):
    with pytest.raises(SettingsError, match="APP_CALLERS") as caught:
        load_settings(Settings, as_variables(app_settings | {"callers": value}))
    assert "hunter2" not in str(caught.value)


def test_a_turn_that_has_spent_its_tokens_starts_no_other_call(serve, upstream):
    upstream.scripts[model.PATH] = in_turn(asks_for(search("docs")), asks_for(REFUND))
    service = serve(add_refund, max_turn_tokens=30)
    for _ in range(2):
        reply = service.post("/v1/chat", json=QUESTION, headers={"idempotency-key": "a"})
        assert (ending(reply), reply.headers["x-should-retry"]) == ("usage_limit", "false")
    assert (len(upstream.calls_to(model.PATH)), refunds(upstream)) == (2, [])


def test_an_agent_as_a_tool_shares_its_parents_usage_cap_and_cancellation(serve, upstream):
    service = serve(add_a_researcher, max_turn_tokens=61)
    upstream.scripts[model.PATH] = in_turn(
        asks_for(RESEARCH), asks_for(REFUND), lambda call: model.say(call, "Because."), say_ok
    )
    reply = service.post("/v1/chat", json=QUESTION).json()
    assert (reply["usage"]["total_tokens"], results(upstream)) == (60, ["Because."])
    assert not refunds(upstream)

    upstream.scripts[model.PATH] = in_turn(asks_for(RESEARCH), asks_for(search("docs")))
    upstream.calls.clear()
    assert ending(service.post("/v1/chat", json=QUESTION)) == "usage_limit"
    assert len(upstream.calls_to(model.PATH)) == 5

    upstream.scripts[model.PATH] = in_turn(asks_for(RESEARCH), Call.hang)
    upstream.calls.clear()
    with service.connect(raw_request("/v1/chat", STREAMED)):
        wait_for_calls(upstream, 2, model.PATH)
    assert_released(upstream.calls_to(model.PATH)[1:])


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "a"}])
def test_an_agent_that_fails_after_a_side_effect_does_not_repeat_it(serve, upstream, headers):
    def script(call):
        done = len(model.tool_results(call))
        if call.json["messages"][0]["content"] == "Research.":
            call.reply({}, 400) if done else asks_for(REFUND)(call)
        else:
            say_ok(call) if done == 2 else asks_for(RESEARCH)(call)

    upstream.scripts |= {model.PATH: script, "/docs/refund": quick_source}
    serve(add_a_researcher_who_refunds).post("/v1/chat", json=QUESTION, headers=headers)
    assert ["It had run refund (done)" in each for each in results(upstream)] == [True, True]
    assert len(refunds(upstream)) == 1


def test_the_examples_in_the_api_docs_work(serve, upstream):
    upstream.scripts[model.PATH] = say_ok
    service = serve()
    schemas = service.get("/openapi.json").json()["components"]["schemas"]
    for path, name in [("/v1/chat", "ChatRequest"), ("/v1/chat/completions", "CompletionRequest")]:
        assert service.post(path, json=schemas[name]["examples"][0]).status_code == 200
