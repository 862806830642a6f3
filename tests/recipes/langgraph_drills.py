"""Copied into a generated project, to show that LangGraph's `astream` stops by default."""

import pytest
from acme_agent import app as app_module
from acme_agent.demo.server import Call
from acme_agent.kit.agent import Ending
from langgraph.graph import START, MessagesState, StateGraph

from .kit.agent.chat import STREAMED
from .kit.support.events import ending
from .kit.support.service import raw_request
from .kit.support.upstream import assert_released, wait_for_calls


@pytest.fixture
def backend():
    return "asyncio"


def use_langgraph():
    async def open_agent(runtime, resources):
        async def look_up(state):
            await resources.sources["news"].get_json()

        graph = StateGraph(MessagesState).add_node(look_up).add_edge(START, "look_up").compile()

        async def agent(turn, emit):
            async for _ in graph.astream({"messages": turn.messages}, stream_mode="messages"):
                pass
            return Ending()

        return agent

    app_module.open_agent = open_agent


def test_its_tool_stops_at_a_disconnect_and_at_the_budget(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    service = serve(use_langgraph, env={"ALLOW_BLOCKING_CALLS": "1"}, request_budget=4)
    with service.connect(raw_request("/v1/chat", STREAMED)):
        wait_for_calls(upstream, 1)
    assert_released(upstream.calls)
    assert ending(service.post("/v1/chat", json=STREAMED)) == "budget_exceeded"
    assert_released(upstream.calls)
