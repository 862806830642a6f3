"""A tool that is not repeatable runs at most once in runs and stored turns, and is on record."""

import signal
from dataclasses import replace

import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.agent.contract import ToolCall

from ..agent.chat import results, search
from ..agent.refunds import (
    REFUND,
    REFUNDED,
    add_refund,
    hold_refunds,
    pass_through,
    refund_then,
    refunds,
    say_ok,
    wrap_the_loop,
)
from ..fixture.tools import Context, tool
from ..support.events import ending, read_events
from ..support.service import raw_request
from ..support.upstream import answer_with, in_turn, quick_source, wait_for_calls
from ..support.waiting import eventually
from .api import body, finished, messages, new_conversation, scalar, start_run


@pytest.fixture(autouse=True)
def refunding(upstream):
    upstream.scripts |= {"/docs/refund": quick_source, model.PATH: refund_then(say_ok)}


def outcomes(state):
    return [effect["outcome"] for effect in state["effects"]]


def stop(service):
    service.signal()
    assert service.wait() == 0


def interrupt_the_answer(service, upstream, *calls):
    """Start a run, and stop the service once its tools have ended."""
    upstream.scripts[model.PATH] = refund_then(in_turn(Call.hang, say_ok), *calls)
    run = start_run(service)
    wait_for_calls(upstream, 2, model.PATH)
    stop(service)
    return run


@pytest.mark.parametrize("setup", [add_refund, pass_through])
def test_sigterm_lets_it_finish_and_starts_no_other(start, upstream, setup):
    def two_refunds(call):
        done = len(model.tool_results(call))
        say_ok(call) if done == 2 else model.ask_for(call, [("refund", {"order": str(done)})])

    upstream.scripts[model.PATH] = two_refunds
    go, service = hold_refunds(upstream), start(setup, drain_timeout=60)
    run = start_run(service)
    with service.stream("GET", f"{run}/events") as follower:
        eventually(lambda: refunds(upstream))
        service.signal()
        eventually(lambda: service.lines("shutdown: draining"))
        go.set()
        assert list(read_events(follower))[-1][1]["code"] == "shutting_down"
    assert (service.wait(), len(refunds(upstream))) == (0, 1)

    state = finished(start(setup), run)
    assert (state["text"], outcomes(state)) == ("ok", ["done", "done"])
    assert [call.json for call in refunds(upstream)] == ["0", "1"]
    assert len(upstream.calls_to(model.PATH)) == 3


def add_a_tool_that_delegates():
    loops = []
    wrap_the_loop(lambda loop, turn, emit: (loops.append(loop), loop(turn, emit))[1])

    @tool()
    async def delegate(context: Context):
        """Have the refund made."""
        await context.sources["news"].get_json()
        return await loops[0].run_tool(ToolCall("inner", "refund", '{"order": "7"}'))


def test_one_that_has_started_may_use_other_tools_during_the_drain(start, upstream):
    service = start(add_a_tool_that_delegates, drain_timeout=60)
    upstream.scripts[model.PATH] = refund_then(say_ok, ("delegate", {}))
    upstream.scripts["/news"] = lambda call: (
        service.signal(),
        call.wait_for(lambda: service.lines("shutdown: draining")),
        quick_source(call),
    )
    start_run(service)
    assert (service.wait(), len(refunds(upstream))) == (0, 1)


def test_the_drain_waits_for_it_with_no_request_in_flight(start, upstream):
    go, service = hold_refunds(upstream), start(add_refund, drain_timeout=60)
    run = start_run(service)
    eventually(lambda: refunds(upstream))
    service.signal()
    assert not refunds(upstream)[0].hung_up.wait(1)
    go.set()
    assert service.wait() == 0
    assert outcomes(finished(start(add_refund), run)) == ["done"]
    assert len(refunds(upstream)) == 1


@pytest.mark.parametrize("end", ["kill -9", "the drain runs out"])
def test_one_that_was_cut_is_not_run_again_and_is_reported_as_unknown(start, upstream, end):
    upstream.scripts["/docs/refund"] = Call.hang
    service = start(add_refund, drain_timeout=0.1)
    run = start_run(service)
    eventually(lambda: refunds(upstream))
    service.kill() if end == "kill -9" else stop(service)

    service = start(add_refund, replica_timeout=0.5)
    state = finished(service, run)
    assert (state["status"], outcomes(state)) == ("succeeded", ["unknown"])
    assert dict(read_events(service.get(f"{run}/events")))["tool_result"]["outcome"] == "unknown"
    assert "outcome is unknown" in results(upstream)[0]
    assert len(refunds(upstream)) == 1


# On SQLite, a process that is frozen inside a transaction holds the whole file.
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
@pytest.mark.parametrize("frozen_in", ["/docs/refund", model.PATH])
def test_a_replica_that_is_wrongly_taken_for_dead_does_not_double_it(start, upstream, frozen_in):
    sleeper, script = start(add_refund, replica_timeout=1), upstream.scripts[frozen_in]
    upstream.scripts[frozen_in] = in_turn(
        lambda call: (call.pause(0.3), sleeper.signal(signal.SIGSTOP), script(call)), script
    )
    run = start_run(sleeper)
    wait_for_calls(upstream, 1, frozen_in)
    assert finished(start(add_refund, replica_timeout=1), run)["text"] == "ok"
    sleeper.signal(signal.SIGCONT)
    eventually(lambda: sleeper.lines("run"))
    assert len(refunds(upstream)) == 1


def deploy_a_loop_that_makes_another_call_first():
    def wrapper(loop, turn, emit):
        async def run_tool(call):
            await loop.run_tool(ToolCall("x", "search", '{"source": "wiki", "query": "audit"}'))
            return await loop.run_tool(call)

        return replace(loop, run_tool=run_tool, system_prompt="A new prompt.")(turn, emit)

    wrap_the_loop(wrapper)


def test_a_deploy_that_changes_the_loop_gives_each_call_its_own_result(start, upstream):
    run = interrupt_the_answer(start(add_refund), upstream, REFUND, search("news"))
    assert finished(start(deploy_a_loop_that_makes_another_call_first), run)["text"] == "ok"
    assert results(upstream) == [REFUNDED, '{"from":"news","q":"x"}']
    paths = ["/docs/refund", "/news", "/wiki", model.PATH]
    assert [len(upstream.calls_to(path)) for path in paths] == [1, 1, 2, 3]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
def test_changed_limits_fail_no_run_and_change_no_result(start, upstream, before, after):
    calls = [("refund", {"order": order}) for order in "abc"]
    run = interrupt_the_answer(start(add_refund, max_tool_calls=before), upstream, *calls)
    told = results(upstream)
    assert finished(start(add_refund, max_tool_calls=after, max_steps=1), run)["text"] == "ok"
    assert (results(upstream), len(refunds(upstream))) == (told, before)


def test_a_run_that_takes_another_path_cannot_reword_it_or_erase_its_record(start, upstream):
    upstream.scripts[model.PATH] = refund_then(Call.hang)
    service = start(add_refund)
    conversation = new_conversation(service)
    run = start_run(service, "Hi", conversation)
    wait_for_calls(upstream, 2, model.PATH)
    stop(service)

    reworded = refund_then(
        lambda call: model.ask_for(call, [("refund", {"order": "#7"})]), search("news")
    )
    upstream.scripts[model.PATH] = reworded
    service = start(deploy_a_wrapper_that_changes_the_question)
    assert finished(service, run)["error"]["code"] == "repeat_refused"
    assert len(refunds(upstream)) == 1
    assert messages(service, conversation)[2]["content"] == REFUNDED


def deploy_a_wrapper_that_changes_the_question():
    extra = {"role": "user", "content": "Today is Tuesday."}
    wrap_the_loop(
        lambda loop, turn, emit: loop(replace(turn, messages=[*turn.messages, extra]), emit)
    )


def assert_the_next_turn_sees(service, upstream, conversation, result):
    upstream.scripts[model.PATH] = say_ok
    eventually(lambda: ending(service.post("/v1/chat", json=body("And?", conversation))) == "done")
    sent = upstream.calls[-1].json["messages"][1:]
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "assistant", "user"]
    assert sent[1]["tool_calls"][0]["function"]["name"] == "refund"
    assert result in sent[2]["content"]
    assert messages(service, conversation)[0]["unanswered"]
    assert len(refunds(upstream)) == 1


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/runs"])
def test_it_is_on_record_when_its_turn_then_fails(start, upstream, path):
    upstream.scripts[model.PATH] = refund_then(answer_with(400))
    service = start(add_refund)
    conversation = new_conversation(service)
    service.post(path, json=body("Hi", conversation))
    wait_for_calls(upstream, 2, model.PATH)
    assert_the_next_turn_sees(service, upstream, conversation, REFUNDED)


def test_it_is_on_record_when_its_client_leaves(start, upstream):
    go, service = hold_refunds(upstream), start(add_refund)
    conversation = new_conversation(service)
    with service.connect(raw_request("/v1/chat", body("Hi", conversation))):
        eventually(lambda: refunds(upstream))
    assert not refunds(upstream)[0].hung_up.wait(0.3)
    go.set()
    assert_the_next_turn_sees(service, upstream, conversation, REFUNDED)


def test_it_is_on_record_when_its_run_is_cancelled(start, upstream):
    go, service = hold_refunds(upstream), start(add_refund)
    conversation = new_conversation(service)
    run = start_run(service, "Hi", conversation)
    eventually(lambda: refunds(upstream))
    assert outcomes(service.delete(run).json()) == ["unknown"]
    assert not refunds(upstream)[0].hung_up.wait(0.6)
    go.set()
    eventually(lambda: service.lines("run"))
    assert outcomes(service.get(run).json()) == ["done"]
    assert_the_next_turn_sees(service, upstream, conversation, REFUNDED)


def test_it_is_on_record_as_unknown_when_a_stored_turn_crashes(start, upstream):
    upstream.scripts["/docs/refund"] = Call.hang
    service = start(add_refund)
    conversation = new_conversation(service)
    with service.connect(raw_request("/v1/chat", body("Hi", conversation))):
        eventually(lambda: refunds(upstream))
        service.kill()
    service = start(replica_timeout=0.5)
    assert_the_next_turn_sees(service, upstream, conversation, "outcome is unknown")


def test_a_result_that_the_model_could_not_take_does_not_spoil_later_turns(start, upstream):
    upstream.scripts["/docs/refund"] = lambda call: call.reply("x" * 20_000)
    upstream.scripts[model.PATH] = refund_then(answer_with(400))
    service = start(add_refund)
    conversation = new_conversation(service)
    service.post("/v1/chat", json=body("Hi", conversation))
    assert_the_next_turn_sees(service, upstream, conversation, "x\n[truncated]")
    assert messages(service, conversation)[2]["content"] == "x" * 20_000


def test_a_chats_key_holds_across_replicas_until_its_conversation_is_deleted(
    start, upstream, database_url
):
    upstream.scripts[model.PATH] = refund_then(in_turn(answer_with(400), say_ok))
    first, second = start(add_refund), start(add_refund)
    conversation = new_conversation(first)
    question, headers = body("Hi", conversation), {"idempotency-key": "k"}
    assert first.post("/v1/chat", json=question, headers=headers).status_code == 424
    headers["x-stainless-retry-count"] = "1"
    for service in (second, first):
        assert service.post("/v1/chat", json=question, headers=headers).json()["text"] == "ok"
    assert (len(refunds(upstream)), len(upstream.calls_to(model.PATH))) == (1, 3)
    assert [each["content"] for each in messages(first, conversation)] == ["Hi", "", REFUNDED, "ok"]
    first.delete(f"/v1/conversations/{conversation}")
    assert scalar(database_url, "SELECT count(*) FROM agent_steps") == 0
