from my_service.demo.model import delta
from my_service.kit.agent.contract import Turn
from my_service.kit.agent.errand import Errand
from my_service.kit.agent.journal import Journal
from my_service.kit.agent.loop import Loop
from my_service.kit.agent.model import Model
from my_service.kit.agent.models.chat_api import ChatApi
from my_service.kit.agent.toolbox import Toolbox
from my_service.kit.concurrency.deadlines import budget
from my_service.kit.concurrency.streams import open_stream
from my_service.kit.upstream.client import Policy

from ..fixture.resources import Resources
from ..fixture.tools import Context, tool
from ..support.sweep import sweep
from ..support.upstream import fake_upstream


def answer(request):
    if request.method == "GET":
        return [b'"found"']
    if b"found" in request.content:
        return [delta(content="a"), delta("stop", content="b"), b"data: [DONE]\n\n"]
    function = {"name": "search", "arguments": '{"source": "docs", "query": "x"}'}
    calls = [{"index": index, "function": function} for index in range(3)]
    return [delta("tool_calls", tool_calls=calls)]


async def whole_turn(leases):
    upstream = leases.shared(lambda: fake_upstream(leases, answer, connections=1))
    toolbox = Toolbox(tool, Context(Resources({"docs": upstream})), Policy(), 1000)
    agent = Loop(
        ask_model=Model(ChatApi(upstream, "m"), toolbox.schemas),
        run_tool=toolbox.run,
        system_prompt="",
        max_steps=2,
        max_tool_calls=3,
    )

    async def produce(emit):
        with Journal().active():
            await Errand().run(lambda: agent(Turn([]), emit))

    with budget(60, "turn"):
        async with open_stream(produce, buffer=1) as events:
            return [event.name async for event in events]


def test_a_whole_turn_survives_cancellation_at_every_step(backend):
    sweep(whole_turn, backend, expect=["tool_call"] * 3 + ["tool_result"] * 3 + ["token"] * 2)
