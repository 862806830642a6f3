"""The agent's parts, as the owner's own code calls and combines them."""

import json
import logging
from functools import partial

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from my_service import kit
from my_service.demo import model
from my_service.kit.agent import Loop, Registry, Turn, answer_of, open_toolbox, openai_api
from my_service.kit.agent import routes as chat

from ..fixture import app as app_module
from ..fixture.routes import router
from ..fixture.tools import Context, tool
from ..support.events import ending
from ..support.upstream import answer_with, quick_source
from ..support.waiting import eventually
from .chat import QUESTION
from .refunds import refund_then, refunds, say_ok
from .test_mcp import STDIO

log = logging.getLogger(__name__)

ANN = {"authorization": "Bearer a"}


def ask_from_a_route_and_a_job():
    agents, open_agent = [], app_module.open_agent

    @tool()
    async def refund(context: Context, order: str):
        """Refund an order."""
        return await context.sources["docs"].post_json("refund", [order, context.caller])

    async def open_and_keep(runtime, resources):
        agents.append(await open_agent(runtime, resources))
        agents.append(await runtime.enter(kit.open_workers()))
        return agents[0]

    @router.post("/ask")
    async def ask(times: int = 1):
        return [await answer_of(agents[0], f"Question {each}") for each in range(times)]

    @router.post("/later")
    async def later(caller: str | None = None):
        async def job():
            log.warning("answer", extra={"text": await answer_of(agents[0], "Hi", caller=caller)})

        agents[1].submit(job)

    app_module.open_agent = open_and_keep


@pytest.fixture
def start(serve, upstream):
    upstream.scripts |= {"/docs/refund": quick_source, model.PATH: refund_then(say_ok)}
    return partial(serve, ask_from_a_route_and_a_job, callers={"ann": ["a"]})


def test_a_question_from_a_route_has_its_caller_and_is_guarded_against_retries(start, upstream):
    service = start()
    for _ in range(2):
        reply = service.post("/ask?times=2", headers=ANN | {"idempotency-key": "k"})
        assert reply.json() == ["ok", "ok"]
    assert [call.json for call in refunds(upstream)] == [["7", "ann"]] * 2
    upstream.scripts[model.PATH] = refund_then(answer_with(400))
    reply = service.post("/ask", headers=ANN)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (424, "false")


def test_a_model_that_insists_pays_once_and_meets_the_token_cap(start, upstream):
    upstream.scripts["/docs/refund"] = answer_with(502)
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [("refund", {"order": "7"})])
    assert ending(start(max_turn_tokens=50).post("/ask", headers=ANN)) == "usage_limit"
    assert (len(refunds(upstream)), len(upstream.calls_to(model.PATH))) == (1, 4)


def test_a_job_must_say_whom_it_acts_for(start, upstream):
    service = start()
    service.expect_traceback = True
    service.post("/later", headers=ANN)
    eventually(lambda: "pass caller=" in service.log)
    assert not upstream.calls
    service.post("/later?caller=billing", headers=ANN)
    assert eventually(lambda: service.lines("answer"))[0]["text"] == "ok"
    assert [call.json for call in refunds(upstream)] == [["7", "billing"]]


@pytest.mark.anyio
async def test_a_loop_outside_any_turn_says_so_before_it_does_anything():
    loop = Loop(ask_model=None, run_tool=None, system_prompt="", max_steps=1, max_tool_calls=1)
    with pytest.raises(RuntimeError, match="answer_of"):
        await loop(Turn([]), None)


@pytest.mark.parametrize("name", ["model", "messages", "stream", "stream_options", "tools"])
def test_an_option_that_would_be_ignored_is_refused(name):
    with pytest.raises(ValueError, match=f"may not set {name}"):
        Turn([], options={name: "small"})


def open_more_toolboxes():
    open_agent = app_module.open_agent

    async def open_all(runtime, resources):
        another = partial(open_toolbox, runtime, Registry(), Context(resources))
        before, agent = await another(main=False), await open_agent(runtime, resources)
        toolboxes = [before, await another(), await another(main=True)]
        router.get("/toolboxes")(lambda: ["s__add" in each.tools for each in toolboxes])
        return agent

    app_module.open_agent = open_all


def test_only_the_main_toolbox_has_the_mcp_servers_and_they_start_once(serve, tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": STDIO}}))
    service = serve(open_more_toolboxes, mcp_config=tmp_path / "mcp.json")
    eventually(lambda: service.get("/toolboxes").json() == [False, False, True], 30)
    assert len(service.process.children()) == 1


@pytest.mark.parametrize("way", ["included", "mounted"])
def test_the_chat_routes_keep_their_budget_and_error_shape_under_a_prefix(
    environment, upstream, way
):
    app = app_module.create_app()
    inner = app if way == "included" else FastAPI()
    for module in (chat, openai_api):
        inner.include_router(module.router, prefix="/teams/{team}")
    if way == "mounted":
        app.mount("", inner)

    @app.post("/not/v1/chat")
    async def not_a_chat():
        return kit.time_left()

    app.router.routes.insert(0, app.router.routes.pop())
    upstream.scripts[model.PATH] = say_ok
    with TestClient(app) as client:
        assert 100 < client.post("/not/v1/chat").json() <= 120
        for path, body in [("chat", QUESTION), ("chat/completions", QUESTION | {"model": "m"})]:
            assert client.post(f"/teams/a/v1/{path}", json=body).status_code == 200
            assert int(upstream.calls[-1].headers["x-request-timeout-ms"]) > 500_000
        upstream.scripts[model.PATH] = answer_with(400)
        assert "error" in client.post(f"/teams/a/v1/{path}", json=body).json()
