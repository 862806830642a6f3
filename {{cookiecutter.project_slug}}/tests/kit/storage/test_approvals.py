"""A run waits for its owner, and then runs exactly what was approved, once."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import pytest

from my_service.demo import model
from my_service.kit import Event
from my_service.kit.agent import Registry, answer_of, open_toolbox
from my_service.kit.agent.contract import Ending, ToolCall

from ..agent.chat import results, search
from ..agent.refunds import (
    REFUND,
    REFUNDED,
    add_refund,
    ask_first,
    refund_then,
    refunds,
    say_ok,
    wrap_the_loop,
)
from ..fixture import app as app_module
from ..fixture.tools import Context, tool
from ..support.events import ending, read_events
from ..support.service import raw_request
from ..support.upstream import quick_source
from ..support.waiting import eventually, takes
from .api import body, connected, finished, messages, new_conversation, scalar, start_run


@pytest.fixture(autouse=True)
def refunding(upstream):
    upstream.scripts |= {"/docs/refund": quick_source, model.PATH: refund_then(say_ok)}


def asked(service, run, **options):
    return eventually(lambda: service.get(run, **options).json()["approvals"], 30)


def answer(service, run, call, approved=True, **options):
    return service.post(f"{run}/approvals/{call['id']}", json={"approved": approved}, **options)


def test_it_waits_with_no_slot_or_budget_through_a_crash_and_a_deploy(
    start, database_url, upstream
):
    limits = {"run_budget": 3, "run_concurrency": 1, "max_runs": 1, "replica_timeout": 1}
    service = start(ask_first, **limits)
    conversation = new_conversation(service)
    run, began = start_run(service, "Refund", conversation), time.monotonic()
    [call] = asked(service, run)
    assert call == {"id": "c0", "name": "refund", "arguments": '{"order": "7"}'}
    other = start_run(service)
    asked(service, other)
    service.signal(signal.SIGKILL)
    service.wait()

    service = start(ask_first, **limits)
    with service.connect(raw_request(f"{run}/events")) as reader, takes(0):
        assert reader.recv(4096).startswith(b"HTTP/1.1 200")
        service.signal()
        eventually(lambda: b"shutting_down" in reader.recv(4096))
    assert service.wait() == 0

    service = start(ask_first, **limits)
    eventually(lambda: time.monotonic() - began > 3)
    assert (service.get(run).json()["status"], refunds(upstream)) == ("waiting", [])
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: answer(service, run, call), range(4)))
    assert {reply.status_code for reply in replies} == {200}
    assert finished(service, run)["usage"]["total_tokens"] == 30
    assert answer(service, run, call, approved=False).status_code == 409
    assert [each.json for each in refunds(upstream)] == ["7"]
    assert [each["content"] for each in messages(service, conversation)][2:] == [REFUNDED, "ok"]
    names = [name for name, _ in read_events(service.get(f"{run}/events"))]
    assert " ".join(names) == "tool_call approval restart tool_call tool_result token done"

    assert service.delete(other).json()["status"] == "cancelled"
    assert answer(service, other, call).status_code == 409
    assert scalar(database_url, "SELECT count(expires) FROM agent_approvals") == 0


def test_each_call_has_its_own_answer_from_its_owner_and_the_rest_run_at_once(start, upstream):
    calls = [REFUND, ("refund", {"order": "8"}), ("refund", {}), search("docs")]
    upstream.scripts[model.PATH] = refund_then(say_ok, *calls)
    service = start(ask_first, api_keys="ann,bob")
    ann, bob = ({"headers": {"authorization": f"Bearer {key}"}} for key in ("ann", "bob"))
    run = start_run(service, **ann)
    seven, eight = asked(service, run, **ann)
    assert len(upstream.calls_to("/docs")) == 1
    assert answer(service, run, seven, **bob).status_code == 404
    assert answer(service, run, {"id": "c3"}, **ann).status_code == 404
    assert answer(service, run, seven, approved="yes", **ann).status_code == 422
    assert answer(service, run, seven, approved=False, **ann).json()["approvals"] == [eight]
    answer(service, run, eight, **ann)
    eventually(lambda: service.get(run, **ann).json()["status"] == "succeeded")
    assert results(upstream)[:2] == ["Error: not run, because the person refused it", REFUNDED]
    assert [each.json for each in refunds(upstream)] == ["8"]
    assert len(upstream.calls_to("/docs")) == 1


def test_an_approval_covers_one_call_and_silence_ends_the_asking(start, upstream):
    def insist(call):
        say_ok(call) if len(model.tool_results(call)) == 3 else model.ask_for(call, [REFUND])

    upstream.scripts[model.PATH] = insist
    service = start(ask_first, approval_timeout=2)
    run = start_run(service)
    [first] = asked(service, run)
    answer(service, run, first)
    [second] = asked(service, run)
    assert answer(service, run, first).json()["approvals"] == [second]
    assert finished(service, run)["status"] == "succeeded"
    done, expired, unasked = results(upstream)
    assert (done, "expired" in expired, "nobody can be asked" in unasked) == (REFUNDED, True, True)
    assert (answer(service, run, second).status_code, len(refunds(upstream))) == (409, 1)


def test_a_refusal_outlives_the_mark_and_a_chat_never_runs_it(serve, upstream, tmp_path):
    database = {"database_url": f"sqlite:///{tmp_path / 'data.db'}"}
    service = serve(ask_first, **database)
    assert ending(service.post("/v1/chat", json=body("Hi", stream=True))) == "done"
    assert "nobody can be asked" in results(upstream)[0]
    run = start_run(service)
    [call] = asked(service, run)
    service.signal()
    assert service.wait() == 0
    service = serve(add_refund, **database)
    answer(service, run, call, approved=False)
    assert (finished(service, run)["effects"], refunds(upstream)) == ([], [])


def a_loop_of_its_own():
    async def agent(loop, turn, emit):
        call = ToolCall("c", "lookup", "{}")
        await emit(Event("tool_call", call.as_event()))
        await emit(Event("token", {"text": (await loop.run_tool(call)).content}))
        return Ending()

    @tool(repeatable=True, needs_approval=True)
    async def lookup():
        """Look something up."""
        return "found"

    wrap_the_loop(agent)


def test_answers_bind_a_loop_that_records_no_steps_and_never_deadlock_with_a_cancel(start):
    service = start(a_loop_of_its_own)
    for approved, words in [(True, "found"), (False, "refused")]:
        run = start_run(service)
        answer(service, run, *asked(service, run), approved)
        assert words in finished(service, run)["text"]
    with ThreadPoolExecutor(2) as pool:
        for run in [start_run(service, "Hi", new_conversation(service)) for _ in range(10)]:
            answered = pool.submit(answer, service, run, *asked(service, run))
            assert service.delete(run).status_code == 200
            assert answered.result().status_code in (200, 409)


def add_the_tool_late():
    open_agent = app_module.open_agent

    async def open_and_add(runtime, resources):
        async def add():
            await anyio.sleep(1.5)
            ask_first()
            await anyio.sleep_forever()

        await runtime.start("a slow server", add)
        return await open_agent(runtime, resources)

    app_module.open_agent = open_and_add


def test_an_approved_call_waits_for_its_tool(serve, upstream, tmp_path):
    database = {"database_url": f"sqlite:///{tmp_path / 'data.db'}"}
    service = serve(ask_first, **database)
    [call] = asked(service, run := start_run(service))
    service.kill()
    answer(service := serve(add_the_tool_late, **database), run, call)
    assert [each["outcome"] for each in finished(service, run)["effects"]] == ["done"]


def guard_the_loop(has_its_own_toolbox, prompt="Help."):
    ask_first()
    open_agent = app_module.open_agent

    async def open_guarded(runtime, resources):
        main = guard = replace(await open_agent(runtime, resources), system_prompt=prompt)
        if has_its_own_toolbox:
            toolbox = await open_toolbox(runtime, Registry(), Context(resources))
            guard = replace(main, ask_model=main.ask_model.offering(toolbox), run_tool=toolbox.run)

        async def agent(turn, emit):
            now = replace(guard, system_prompt=f"Guard. It is {time.time()}.")
            assert await answer_of(now, turn.messages[-1]["content"]) == "safe"
            return await main(turn, emit)

        return agent

    app_module.open_agent = open_guarded


@pytest.mark.parametrize("has_its_own_toolbox", [True, False])
def test_a_guard_with_the_time_in_its_prompt_leaves_the_approved_call_to_its_loop(
    serve, upstream, has_its_own_toolbox
):
    def script(call):
        is_guard = call.json["messages"][0]["content"].startswith("Guard")
        model.say(call, "safe") if is_guard else refund_then(say_ok)(call)

    upstream.scripts[model.PATH] = script
    service = serve(partial(guard_the_loop, has_its_own_toolbox))
    run = start_run(service)
    answer(service, run, asked(service, run)[0])
    assert (finished(service, run)["status"], len(refunds(upstream))) == ("succeeded", 1)
    assert results(upstream) == [REFUNDED]
    prompts = [call.json["messages"][0]["content"][:4] for call in upstream.calls_to(model.PATH)]
    assert prompts == ["Guar", "Help", "Guar", "Help"]


def guard_and_reword_the_prompt():
    guard_the_loop(has_its_own_toolbox=True, prompt="Help, in other words.")


def test_a_run_that_waits_in_format_3_is_paid_once_behind_a_new_guard(serve, upstream, tmp_path):
    upstream.scripts[model.PATH] = lambda call: model.say(call, "safe")
    url = f"sqlite:///{shutil.copy(Path(__file__).with_name('version_3.db'), tmp_path)}"
    with connected(url) as connection:  # An approval lasts for a day, and the file is older.
        connection.exec_driver_sql(f"UPDATE agent_approvals SET expires = {2**62}")
    service = serve(guard_and_reword_the_prompt, database_url=url)
    [waiting] = service.get("/v1/runs?status=waiting").json()["runs"]
    run = f"/v1/runs/{waiting['id']}"
    answer(service, run, waiting["approvals"][0])
    assert finished(service, run)["status"] == "succeeded"
    assert ([each.json for each in refunds(upstream)], results(upstream)) == (["7"], [REFUNDED])
