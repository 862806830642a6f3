"""The four patterns and the limits, on the agent's routes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from my_service.demo import model
from my_service.demo.server import Call

from ..support.events import ending, read_events
from ..support.service import raw_request
from ..support.tls import secure_upstream
from ..support.traces import TRACEPARENT, attributes_of, collect_traces, span_names
from ..support.upstream import (
    after_all_arrive,
    answer_with,
    assert_no_further_calls,
    assert_released,
    in_turn,
    quick_source,
    wait_for_calls,
)
from ..support.waiting import eventually, takes
from .chat import QUESTION, STREAMED, one_token_then, results, search, text_of, tools_then_report

either_way = pytest.mark.parametrize("body", [QUESTION, STREAMED], ids=["plain", "streamed"])


def test_a_token_reaches_the_client_before_the_next_one_exists(serve, upstream):
    received = threading.Event()

    def rest(call):
        call.wait_for(received.is_set)
        call.write(model.delta(content="two"))
        model.finish(call)

    upstream.scripts[model.PATH] = one_token_then(rest)
    service = serve()
    with service.stream("POST", "/v1/chat", json=STREAMED) as response:
        events = read_events(response)
        assert next(events) == ("token", {"text": "one"})
        received.set()
        done = {"finish_reason": "stop", "usage": model.USAGE}
        done["messages"] = [{"role": "assistant", "content": "onetwo"}]
        assert list(events) == [("token", {"text": "two"}), ("done", done)]
    assert service.metric("app_first_token_seconds_count") == 1


def test_tools_run_side_by_side_and_usage_is_summed(serve, upstream):
    upstream.scripts = dict.fromkeys(upstream.scripts, after_all_arrive(upstream, 3, quick_source))
    upstream.scripts[model.PATH] = tools_then_report(*map(search, ["docs", "news", "wiki"]))
    service = serve(model_url=f"{upstream.url}/v1/", model_api_key="model-key")
    usage = {name: count * 2 for name, count in model.USAGE.items()}
    reply = service.post("/v1/chat", json=QUESTION).json()
    assert reply.pop("messages")[1:4] == upstream.calls[-1].json["messages"][3:]
    assert reply == {"text": "ok", "finish_reason": "stop", "usage": usage}
    assert results(upstream) == [
        f'{{"from":"{name}","q":"x"}}' for name in ("docs", "news", "wiki")
    ]
    assert upstream.calls[0].headers["authorization"] == "Bearer model-key"
    assert upstream.calls[0].json["tools"][0]["function"]["name"] == "search"
    assert "authorization" not in upstream.calls_to("/docs")[0].headers


@either_way
def test_a_model_that_never_answers_times_out(serve, upstream, body):
    upstream.scripts[model.PATH] = Call.hang
    service = serve(model_timeout=0.5)
    with takes(0.5):
        response = service.post("/v1/chat", json=body)
    assert (response.status_code, ending(response)) == (504, "call_timeout")
    assert_released(upstream.calls)


@pytest.mark.parametrize(
    "filler", [b": busy\n\n", model.delta(content=""), model.delta(tool_calls=[{}])]
)
def test_filler_does_not_hold_off_the_idle_timeout(serve, upstream, filler):
    def fill(call):
        while True:
            call.write(filler)
            call.pause(0.05)

    upstream.scripts[model.PATH] = one_token_then(fill)
    service = serve(model_idle_timeout=0.5)
    with takes(0.5):
        assert ending(service.post("/v1/chat", json=STREAMED)) == "call_timeout"
    assert int(upstream.calls[0].headers["x-request-timeout-ms"]) > 80_000


def test_steady_tokens_do_hold_it_off(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: model.say(call, "a " * 30, pause=0.05)
    assert (
        serve(model_idle_timeout=0.8).post("/v1/chat", json=QUESTION).json()["text"].count("a")
        == 30
    )


@either_way
def test_a_loop_of_fast_calls_spends_the_budget(serve, upstream, body):
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [search("docs")])
    service = serve(request_budget=0.5, max_steps=100_000)
    with takes(0.5):
        assert ending(service.post("/v1/chat", json=body)) == "budget_exceeded"


def test_text_before_a_tool_call_is_kept_apart_from_text_after_it(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: (
        model.say(call, "Found it.")
        if model.tool_results(call)
        else model.ask_for(call, [search("docs")], text="Let me check.")
    )
    service, whole = serve(), "Let me check.\n\nFound it."
    assert service.post("/v1/chat", json=QUESTION).json()["text"] == whole
    assert text_of(service.post("/v1/chat", json=STREAMED)) == whole
    [choice] = service.post("/v1/chat/completions", json=QUESTION).json()["choices"]
    assert choice["message"]["content"] == whole


def test_steps_are_limited(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [search("docs")])
    assert ending(serve(max_steps=3).post("/v1/chat", json=QUESTION)) == "step_limit"
    assert (len(upstream.calls_to(model.PATH)), len(upstream.calls_to("/docs"))) == (3, 2)


@either_way
@pytest.mark.parametrize(
    ("script", "calls"),
    [(Call.hang, 1), (one_token_then(Call.hang), 1), (tools_then_report(search("news")), 2)],
    ids=["before the first token", "mid-answer", "during a tool"],
)
def test_a_client_that_leaves_stops_the_work(serve, upstream, body, script, calls):
    upstream.scripts |= {model.PATH: script, "/news": Call.hang}
    with serve().connect(raw_request("/v1/chat", body)) as client:
        wait_for_calls(upstream, calls)
        if body is STREAMED and script is not Call.hang:
            assert b"event: to" in client.recv(4096)
    assert_released([upstream.calls[-1]])
    assert_no_further_calls(upstream)


@pytest.mark.parametrize("stop", [Call.end, Call.cut])
def test_an_unfinished_answer_is_an_error_and_is_never_replayed(serve, upstream, stop):
    upstream.scripts[model.PATH] = one_token_then(lambda call: (call.pause(0.3), stop(call)))
    response = serve().post("/v1/chat", json=STREAMED)
    assert (text_of(response), ending(response)) == ("one", "upstream_error")
    assert len(upstream.calls) == 1


def test_tokens_that_arrive_together_with_a_cut_are_not_lost(serve, upstream):
    tokens = model.delta(content="x") * 2000
    upstream.scripts[model.PATH] = one_token_then(lambda call: (call.write(tokens), call.cut()))
    response = serve().post("/v1/chat", json=STREAMED)
    assert (text_of(response), ending(response)) == ("one" + "x" * 2000, "upstream_error")


def test_a_failure_before_any_token_is_retried(serve, upstream):
    upstream.scripts[model.PATH] = in_turn(answer_with(503), Call.cut, lambda c: model.say(c, "hi"))
    assert serve().post("/v1/chat", json=QUESTION).json()["text"] == "hi"


def test_an_error_inside_the_stream_is_logged_without_the_prompt_or_key(serve, upstream):
    error = {"error": {"message": "out of memory on 'a private question' for model-key"}}
    upstream.scripts[model.PATH] = one_token_then(lambda call: call.write(model.frame(error)))
    service = serve(model_api_key="model-key")
    response = service.post("/v1/chat", json=STREAMED)
    assert (text_of(response), ending(response)) == ("one", "upstream_error")
    eventually(lambda: "out of memory" in service.log)
    assert "out of memory" not in response.text
    assert "private" not in service.log
    assert "model-key" not in service.log


def flood(piece):
    def script(call):
        while True:
            call.write(piece)

    return one_token_then(script)


@pytest.mark.parametrize(
    "piece",
    [b"x" * 9999, b"data: x\n" * 999, model.delta(content="x" * 999)],
    ids=["line", "event", "answer"],
)
def test_endless_output_is_an_upstream_error(serve, upstream, piece):
    upstream.scripts[model.PATH] = flood(piece)
    assert "more than 200000" in serve(max_body_bytes=200_000).post("/v1/chat", json=QUESTION).text
    assert_released(upstream.calls)


def test_a_model_at_full_speed_is_still_cancelled_and_lets_others_run(serve, upstream):
    upstream.scripts[model.PATH] = flood(model.delta(content="") * 1000)
    service = serve(request_budget=1)
    with ThreadPoolExecutor() as pool, takes(1):
        reply = pool.submit(service.post, "/v1/chat", json=QUESTION)
        wait_for_calls(upstream, 1)
        assert service.get("/healthz").status_code == 200
        assert not reply.done()
        assert ending(reply.result()) == "budget_exceeded"


def test_a_bad_body_gets_a_problem(serve):
    service, headers = serve(), {"content-type": "application/json"}
    for content in (
        b"{",
        b'{"messages": []}',
        b'{"messages": [{"role": "private", "content": "x"}]}',
        rb'{"messages": [{"role": "user", "content": "\ud800"}]}',
        rb'{"messages": [{"role": "user", "content": "x"}], "\ud800": 1}',
        b"\xff",
    ):
        response = service.post("/v1/chat", content=content, headers=headers)
        assert ending(response) == "invalid_request"
        assert "private" not in response.text


def test_model_and_tool_calls_have_spans(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    serve(env=collect_traces(upstream)).post("/v1/chat", json=STREAMED, headers=TRACEPARENT)
    eventually(lambda: {"chat scripted", "execute_tool search", "GET"} <= span_names(upstream))
    assert attributes_of(upstream, "chat scripted")["gen_ai.usage.output_tokens"] == 5
    assert attributes_of(upstream, "execute_tool search")["gen_ai.tool.name"] == "search"


@pytest.mark.parametrize(
    ("count", "size", "pause"), [(10, 1, 0.004), (3000, 1000, 0)], ids=["trickle", "burst"]
)
def test_an_answer_over_tls_is_whole_when_the_server_closes_after_it(
    serve, tmp_path, count, size, pause
):
    def answer(call):
        model.say(call, f" {'x' * size}" * count, pause)
        call.cut()

    with secure_upstream({model.PATH: answer}, tmp_path) as (secure, trusted):
        service = serve(env=trusted, model_url=f"{secure.url}/v1")
        for _ in range(3):
            with service.stream("POST", "/v1/chat", json=STREAMED) as response:
                time.sleep(0.2)  # So that back-pressure reaches the model's socket.
                response.read()
            assert (len(text_of(response)), ending(response)) == (count * (size + 1), "done")


def test_an_escaped_echo_of_the_prompt_is_not_logged(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: call.reply(
        {"too long": call.json["messages"][1]}, 400
    )
    service = serve()
    service.post("/v1/chat", json={"messages": [{"role": "user", "content": "Жж😀 " * 5}]})
    [line] = eventually(lambda: service.lines("model answered 400"))
    assert "too long" in line["reason"]
    assert not any(trace in line["reason"] for trace in ("Ж", "0416"))


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/chat/completions"])
def test_a_flood_of_unknown_fields_costs_no_more_than_parsing_it(serve, path):
    service, junk = serve(), dict.fromkeys(map(str, range(199_000)), 0)
    before = service.process.memory_info().rss
    for body in (QUESTION | junk, {"messages": [QUESTION["messages"][0] | junk]}):
        assert "too many fields" in service.post(path, json=body).text
    assert service.process.memory_info().rss - before < 100_000_000
