"""Copied into a generated project, to drill the recipe for an agent as a tool."""

import pytest
from acme_agent.demo import model

from .kit.agent.chat import QUESTION, results, search
from .kit.support.upstream import in_turn


@pytest.fixture
def backend():
    return "asyncio"


def test_it_has_its_own_prompt_and_tools_and_its_usage_counts(serve, upstream):
    upstream.scripts[model.PATH] = in_turn(
        lambda call: model.ask_for(call, [("research", {"question": "Why?"})]),
        lambda call: model.ask_for(call, [search("docs")]),
        lambda call: model.say(call, "Because."),
    )
    reply = serve().post("/v1/chat", json=QUESTION).json()
    assert (reply["usage"]["total_tokens"], results(upstream)) == (60, ["Because."])
    inner = upstream.calls_to(model.PATH)[1].json
    assert inner["messages"][0]["content"].startswith("Search")
    assert [each["function"]["name"] for each in inner["tools"]] == ["search"]
