"""A tool that is not repeatable runs to its end, and at most once."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit import Problem
from my_service.kit.agent import claims
from my_service.kit.agent.shelf import MemoryShelf

from ..fixture.tools import Context, tool
from ..support.events import ending, read_events
from ..support.foreign import asyncio_library
from ..support.service import raw_request
from ..support.upstream import (
    answer_with,
    assert_no_further_calls,
    assert_released,
    in_turn,
    quick_source,
    wait_for_calls,
)
from ..support.waiting import eventually, takes
from .chat import QUESTION, STREAMED, results, search
from .refunds import (
    REFUND,
    REFUNDED,
    add_refund,
    hold_refunds,
    pass_through,
    refund_then,
    refunds,
    say_ok,
    try_again_whatever_the_ending,
    try_twice,
    wrap_the_loop,
)

KEY = {"idempotency-key": "k"}


@pytest.fixture(autouse=True)
def refunding(upstream):
    upstream.scripts |= {"/docs/refund": quick_source, model.PATH: refund_then(say_ok)}


def ask_with_the_sdk(service, retries=2, timeout=20, **options):
    url = f"{service.url}/v1"
    with openai.OpenAI(base_url=url, api_key="-", max_retries=retries, timeout=timeout) as client:
        return client.chat.completions.create(model="any", **QUESTION, **options)


def keys(upstream):
    return [call.headers["idempotency-key"] for call in refunds(upstream)]


@pytest.mark.parametrize("setup", [add_refund, pass_through])
@pytest.mark.parametrize("body", [QUESTION, STREAMED], ids=["plain", "streamed"])
def test_it_ends_after_its_client_has_left_and_nothing_new_starts(serve, upstream, body, setup):
    upstream.scripts |= {
        "/news": Call.hang,
        model.PATH: refund_then(say_ok, REFUND, search("news")),
    }
    go, service = hold_refunds(upstream), serve(setup, drain_timeout=20)
    with service.connect(raw_request("/v1/chat", body)):
        wait_for_calls(upstream, 3)
    assert_released(upstream.calls_to("/news"))
    service.signal()
    assert eventually(lambda: service.lines("shutdown: draining"))[0]["in_flight"] == 1
    assert not refunds(upstream)[0].hung_up.wait(1.2)
    go.set()
    assert service.wait() == 0
    [line] = service.lines("tool")
    assert (line["outcome"], [line["idempotency_key"]]) == ("done", keys(upstream))
    assert len(upstream.calls) == 3


@pytest.mark.parametrize("body", [QUESTION, STREAMED], ids=["plain", "streamed"])
def test_a_callers_deadline_is_answered_while_it_runs(serve, upstream, body):
    go, service = hold_refunds(upstream), serve(add_refund)
    with takes(0.8):
        response = service.post("/v1/chat", json=body, headers={"x-request-timeout-ms": "800"})
    assert ending(response) == "budget_exceeded"
    assert "refund (unknown)" in response.text
    assert int(refunds(upstream)[0].headers["x-request-timeout-ms"]) > 5000
    go.set()
    assert eventually(lambda: service.lines("tool"))[0]["outcome"] == "done"
    assert_no_further_calls(upstream)


@pytest.mark.parametrize("setup", [add_refund, pass_through])
@pytest.mark.parametrize("end", ["budget_exceeded", "shutting_down"])
def test_the_budget_and_shutdown_still_bound_it(serve, upstream, setup, end):
    service = serve(setup, request_budget=1 if end == "budget_exceeded" else 60, drain_timeout=0.1)
    upstream.scripts["/docs/refund"] = lambda call: (
        end == "shutting_down" and service.signal(),
        call.hang(),
    )
    response = service.post("/v1/chat", json=QUESTION)
    assert (response.status_code, ending(response)) == (424, end)
    assert "retry-after" not in response.headers
    assert_released(refunds(upstream))
    assert eventually(lambda: service.lines("tool"))[0]["outcome"] == "unknown"
    assert end != "shutting_down" or service.wait() == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("then", "code"),
    [
        (answer_with(500), "upstream_error"),
        (lambda call: model.ask_for(call, [search("docs")]), "step_limit"),
    ],
    ids=["the model fails", "step limit"],
)
def test_a_failure_after_it_is_not_retried_by_the_sdk(serve, upstream, then, code, stream):
    upstream.scripts[model.PATH] = refund_then(then)
    service = serve(add_refund, max_steps=3)
    with pytest.raises(openai.APIStatusError, match=r"refund \(done\)") as caught:
        ask_with_the_sdk(service, stream=stream)
    assert (caught.value.status_code, caught.value.code) == (424, code)
    assert caught.value.response.headers["x-should-retry"] == "false"
    assert len(refunds(upstream)) == len(eventually(lambda: service.lines("request"))) == 1


def test_the_step_limit_is_not_retried_whatever_the_tools(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [search("docs")])
    with pytest.raises(openai.InternalServerError):
        ask_with_the_sdk(serve(max_steps=2))
    assert len(upstream.calls_to(model.PATH)) == 2


def test_failures_before_it_are_retried_and_it_then_runs(serve, upstream):
    upstream.scripts[model.PATH] = in_turn(answer_with(400), answer_with(400), refund_then(say_ok))
    assert ask_with_the_sdk(serve(add_refund)).choices[0].message.content == "ok"
    assert len(refunds(upstream)) == 1


def test_the_sdks_retry_after_its_own_timeout_does_not_run_it_again(serve, upstream):
    service = serve(add_refund)
    upstream.scripts[model.PATH] = answer_with(400)
    with pytest.raises(openai.InternalServerError):  # An identical request that did nothing.
        ask_with_the_sdk(service, retries=0)
    go, upstream.scripts[model.PATH] = hold_refunds(upstream), refund_then(say_ok)
    with pytest.raises(openai.APIStatusError) as caught:
        ask_with_the_sdk(service, timeout=1)
    go.set()
    assert (caught.value.code, len(refunds(upstream))) == ("repeat_refused", 1)


def test_a_retry_of_an_attempt_that_this_replica_never_saw_runs_only_repeatable_tools(
    serve, upstream
):
    service, retry = serve(add_refund), {"x-stainless-retry-count": "1"}
    assert ending(service.post("/v1/chat", json=QUESTION, headers=retry)) == "repeat_refused"
    upstream.scripts[model.PATH] = refund_then(say_ok, search("docs"))
    assert ending(service.post("/v1/chat", json=QUESTION, headers=retry)) == "done"
    assert not refunds(upstream)


def test_with_a_key_the_sdks_retry_waits_for_it_and_gets_the_answer(serve, upstream):
    go, service = hold_refunds(upstream), serve(add_refund)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask_with_the_sdk, service, timeout=2, extra_headers=KEY)
        eventually(lambda: service.metric("app_requests_in_flight") == 2)
        go.set()
        assert reply.result().choices[0].message.content == "ok"
    assert (len(refunds(upstream)), results(upstream)) == (1, [REFUNDED])


def test_with_a_key_a_repeat_goes_on_from_where_the_first_attempt_failed(serve, upstream):
    upstream.scripts[model.PATH] = refund_then(in_turn(answer_with(400), say_ok))
    service = serve(add_refund)
    replies = [service.post("/v1/chat", json=QUESTION, headers=KEY) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [424, 200, 200]
    assert replies[1].json() == replies[2].json()
    assert (len(refunds(upstream)), len(upstream.calls_to(model.PATH))) == (1, 3)


def test_a_keyed_chat_does_not_run_it_again_in_another_process_or_after_a_restart(
    serve, upstream, tmp_path
):
    def start():
        shared = {}
        shared["database_url"] = f"sqlite:///{tmp_path / 'data.db'}"  # [storage]
        return serve(add_refund, **shared)

    expected = "repeat_refused"
    expected = "done"  # [storage]
    first, beside = start(), start()
    assert ending(first.post("/v1/chat", json=QUESTION, headers=KEY)) == "done"
    first.kill()
    for service in (beside, start()):
        for _ in range(2):
            assert ending(service.post("/v1/chat", json=QUESTION, headers=KEY)) == expected
    assert len(refunds(upstream)) == 1
    another = {"idempotency-key": "another"}
    assert ending(beside.post("/v1/chat", json=QUESTION, headers=another)) == "done"
    assert not any(b"private" in each.read_bytes() for each in tmp_path.glob("*/claims.db"))


@pytest.mark.anyio
async def test_a_claim_lasts_a_day_and_one_that_cannot_be_written_is_a_refusal(
    tmp_path, monkeypatch, caplog
):
    assert [await claims.claim(tmp_path, "job", each) for each in "aba"] == [True, False, True]
    monkeypatch.setattr(claims, "KEPT_FOR", -1)
    assert [await claims.claim(tmp_path, "old", each) for each in "ab"] == [True, True]
    with pytest.raises(Problem, match="could not be recorded"):
        await claims.claim(tmp_path / "claims.db/not a folder", "job", "a")
    assert "APP_STATE_DIR" in caplog.text


def test_tools_keys_derive_from_the_requests_key_and_caller(serve, upstream, tmp_path):
    upstream.scripts[model.PATH] = refund_then(say_ok, REFUND, REFUND)
    first, second = (  # As on two machines.
        serve(add_refund, api_keys="a,b", state_dir=tmp_path / each) for each in "12"
    )
    attempts = [(first, "a", "k"), (second, "a", "k"), (first, "b", "k"), (first, "a", "other")]
    for service, caller, key in [*attempts, (first, "a", ""), (first, "a", "")]:
        headers = {"authorization": f"Bearer {caller}", "idempotency-key": key}
        assert ending(service.post("/v1/chat", json=QUESTION, headers=headers)) == "done"
    used = keys(upstream)
    assert set(used[:2]) == set(used[2:4])
    assert (len(used), len(set(used))) == (12, 10)


def test_a_wrapper_that_tries_the_loop_again_does_not_run_it_again(serve, upstream):
    service = serve(try_twice)
    upstream.scripts[model.PATH] = refund_then(in_turn(answer_with(400), say_ok))
    assert service.post("/v1/chat", json=QUESTION).json()["text"] == "ok"
    assert (len(refunds(upstream)), results(upstream)) == (1, [REFUNDED])

    reworded = refund_then(say_ok, ("refund", {"order": "#7"}))
    upstream.scripts[model.PATH] = in_turn(refund_then(say_ok), answer_with(400), reworded)
    assert ending(service.post("/v1/chat", json=QUESTION)) == "repeat_refused"
    assert len(refunds(upstream)) == 2


def test_nor_does_one_that_dislikes_the_answer_and_rewrites_calls(serve, upstream):
    assert ending(serve(try_again_whatever_the_ending).post("/v1/chat", json=QUESTION)) == "done"
    assert [call.json for call in refunds(upstream)] == ["a/7"]
    assert len(upstream.calls_to(model.PATH)) == 4


def test_a_key_with_other_messages_is_refused(serve, upstream):
    service, other = serve(add_refund), {"messages": [{"role": "user", "content": "Again"}]}
    assert ending(service.post("/v1/chat", json=QUESTION, headers=KEY)) == "done"
    assert ending(service.post("/v1/chat", json=other, headers=KEY)) == "invalid_request"
    assert len(refunds(upstream)) == 1


def test_a_call_with_bad_arguments_has_not_started(serve, upstream):
    upstream.scripts[model.PATH] = refund_then(answer_with(400), ("refund", {}))
    assert serve(add_refund).post("/v1/chat", json=QUESTION).status_code == 502
    assert "invalid arguments" in results(upstream)[0]


@pytest.mark.parametrize(
    ("script", "outcome"),
    [(Call.hang, "timed_out"), (Call.cut, "unknown"), (answer_with(504), "unknown")],
)
def test_a_model_that_insists_cannot_repeat_a_call_that_may_have_worked(
    serve, upstream, script, outcome
):
    def insist(call):
        say_ok(call) if len(model.tool_results(call)) == 2 else model.ask_for(call, [REFUND])

    upstream.scripts |= {"/docs/refund": script, model.PATH: insist}
    events = read_events(serve(add_refund, call_timeout=0.5).post("/v1/chat", json=STREAMED))
    assert [data["outcome"] for name, data in events if name == "tool_result"] == [outcome] * 2
    assert "may have taken effect" in results(upstream)[0]
    assert len(refunds(upstream)) == 1


def add_a_tool_with_an_odd_result():
    @tool()
    async def commit(context: Context):
        """Commit."""
        return {"connection": context.sources["docs"], "private": b"\xff"}


def test_a_result_that_is_not_json_is_still_a_success(serve, upstream):
    upstream.scripts[model.PATH] = refund_then(say_ok, ("commit", {}))
    events = dict(read_events(serve(add_a_tool_with_an_odd_result).post("/v1/chat", json=STREAMED)))
    assert events["tool_result"]["outcome"] == "done"
    assert results(upstream)[0].startswith("The tool ran and succeeded")


def use_an_asyncio_library():
    wrap_the_loop(lambda loop, turn, emit: asyncio_library(lambda: loop(turn, emit)))


@pytest.mark.parametrize("backend", ["asyncio"])
def test_a_loop_that_cleans_up_the_asyncio_way_stops(serve, upstream):
    upstream.scripts[model.PATH] = Call.hang
    service = serve(use_an_asyncio_library, request_budget=2)
    with service.connect(raw_request("/v1/chat", STREAMED)):
        wait_for_calls(upstream, 1)
    assert_released(upstream.calls)
    assert ending(service.post("/v1/chat", json=QUESTION)) == "budget_exceeded"
    assert_released(upstream.calls)
    assert int(upstream.calls[-1].headers["x-request-timeout-ms"]) <= 2000


@pytest.mark.anyio
async def test_journals_in_memory_are_bounded():
    shelf = MemoryShelf(max_bytes=100_000)
    for job in map(str, range(100)):
        _, write = await shelf.open(job, None)
        await write("key", {"result": "x" * 10_000})
    assert (await shelf.open("99", None))[0] != {}
    assert (await shelf.open("80", None))[0] == {}
