"""Model servers as they are: what they attach, how they fail, and the fallback."""

import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.runtime.environment import SettingsError, as_variables, load_settings

from ..fixture.resources import Settings
from ..support.events import ending
from ..support.upstream import answer_with, assert_released, in_turn
from .chat import QUESTION, STREAMED, one_token_then, text_of
from .dialects import DIALECTS, speaking

SECOND = "/second/chat/completions"


@pytest.fixture
def backend():
    return "asyncio"  # Nothing here depends on it.


def say_ok(call):
    model.say(call, "ok")


def streams(*chunks):
    return lambda call: (model.begin(call), call.write(b"".join(chunks) or b":\n\n"), call.end())


def test_what_a_provider_attaches_goes_back_to_it_in_this_turn_and_the_next(serve, upstream):
    service = serve()
    for dialect in DIALECTS:
        upstream.scripts[model.PATH] = speaking(dialect)
        reply = service.post("/v1/chat", json=QUESTION).json()
        assert reply.get("text") == "ok", dialect
        assert [each["role"] for each in reply["messages"]] == ["assistant", "tool", "assistant"]
        history = [*QUESTION["messages"], *reply["messages"], *QUESTION["messages"]]
        assert text_of(service.post("/v1/chat", json=STREAMED | {"messages": history})) == "ok"
    assert len(upstream.calls_to("/docs")) == len(DIALECTS)


def test_a_passing_failure_before_the_first_token_is_retried_however_it_is_told(serve, upstream):
    service, half_a_call = serve(), model.delta(tool_calls=[{"function": {"name": "search"}}])
    for script, is_retried in [
        (streams(model.frame({"error": {"type": "overloaded_error"}})), True),
        (streams(model.frame({"choices": [{"error": {"code": 502}}]})), True),
        (streams(model.delta("insufficient_system_resource")), True),
        (streams(half_a_call), True),
        (streams(b"data: [DONE]\n\n"), True),
        (lambda call: call.reply([{"error": {"code": 503}}]), True),
        (streams(model.frame({"error": {"code": 400, "message": "no"}})), False),
        (streams(model.delta(content="one"), model.frame({"error": "overloaded"})), False),
    ]:
        upstream.scripts[model.PATH] = in_turn(script, say_ok)
        expected = "done" if is_retried else "upstream_error"
        assert ending(service.post("/v1/chat", json=STREAMED)) == expected


def test_a_failure_that_the_caller_can_act_on_has_its_own_code(serve, upstream):
    service = serve(max_attempts=1)
    for status, words, headers, expected in [
        (400, "context_length_exceeded", {}, (400, "context_too_long", None)),
        (
            400,
            "the request exceeds the available context size",
            {},
            (400, "context_too_long", None),
        ),
        (400, "prompt is too long: 9 tokens > 8 maximum", {}, (400, "context_too_long", None)),
        (200, "This model's maximum context length is 8", {}, (400, "context_too_long", None)),
        (400, "longer than the maximum model length", {}, (400, "context_too_long", None)),
        (400, "Invalid schema: in context=('size',)", {}, (502, "upstream_error", None)),
        (400, "invalid_image_format", {}, (422, "invalid_request", None)),
        (200, "status: 429", {}, (429, "overloaded", "1")),
        (429, "slow down", {"retry-after": "7"}, (429, "overloaded", "7")),
        (503, "busy", {"retry-after-ms": "1500"}, (503, "overloaded", "2")),
        (429, "insufficient_quota", {}, (502, "upstream_error", None)),
        (400, "anything else", {}, (502, "upstream_error", None)),
    ]:
        answer = {"error": {"message": words}}, status, headers
        upstream.scripts[model.PATH] = lambda call, answer=answer: call.reply(*answer)
        reply = service.post("/v1/chat", json=QUESTION)
        assert (reply.status_code, ending(reply), reply.headers.get("retry-after")) == expected


def test_the_defaults_leave_a_model_minutes_and_options_and_headers_are_sent(serve, upstream):
    options = {"reasoning_effort": "low", "max_completion_tokens": 9, "stream_options": None}
    service = serve(model_options=options, model_headers={"api-key": "hunter2"})
    service.post("/v1/chat/completions", json=QUESTION | {"max_tokens": 5})
    [call] = upstream.calls
    sent = {name: call.json.get(name) for name in [*options, "max_tokens"]}
    assert sent == {**options, "max_completion_tokens": 5, "max_tokens": None}
    assert call.headers["api-key"] == "hunter2"
    assert int(call.headers["x-request-timeout-ms"]) > 500_000
    assert Settings.model_fields["model_idle_timeout"].default > 180


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_options", {"stream": False}),
        ("model_headers", {"a": "b\nc"}),
        ("fallback_model_url", "http://a"),
    ],
)
def test_a_bad_setting_for_a_model_is_named(app_settings, name, value):
    with pytest.raises(SettingsError, match=name.upper()):
        load_settings(Settings, as_variables(app_settings | {name: value}))


def test_the_fallback_steps_in_only_before_the_first_token(serve, upstream):
    second = {"fallback_model_name": "spare", "fallback_model_url": f"{upstream.url}/second"}
    service = serve(model_api_key="key", fallback_after=0.5, max_attempts=1, **second)
    upstream.scripts[SECOND] = lambda call: model.say(call, "spare")
    for script, text, outcome in [
        (Call.hang, "spare", "done"),
        (answer_with(500), "spare", "done"),
        (one_token_then(Call.cut), "one", "upstream_error"),
        (one_token_then(lambda call: (call.pause(0.7), model.finish(call))), "one", "done"),
    ]:
        upstream.scripts[model.PATH] = script
        reply = service.post("/v1/chat", json=STREAMED)
        assert (text_of(reply), ending(reply)) == (text, outcome)
    assert_released(upstream.calls_to(model.PATH)[:1])
    assert [service.metric("app_model_fallbacks_total", reason=r) for r in ("slow", "failed")] == [
        1,
        1,
    ]
    assert "authorization" not in upstream.calls_to(SECOND)[0].headers

    upstream.scripts[model.PATH] = in_turn(speaking("Gemini"), answer_with(500))
    assert service.post("/v1/chat", json=QUESTION).json()["text"] == "spare"
    assert b"signature" not in upstream.calls[-1].body


def test_tokens_are_counted_by_kind(serve, upstream):
    details = {"prompt_tokens_details": {"cached_tokens": 4}}
    details["completion_tokens_details"] = {"reasoning_tokens": 3}
    usage = model.frame({"choices": [], "usage": model.USAGE | details})
    upstream.scripts[model.PATH] = streams(model.delta("stop", content="a"), usage)
    service = serve()
    assert service.post("/v1/chat", json=QUESTION).json()["usage"] == model.USAGE
    kinds = ("input", "output", "cached", "reasoning")
    assert [service.metric("app_model_tokens_total", kind=k) for k in kinds] == [10, 5, 4, 3]


def test_a_step_from_elsewhere_gets_a_stand_in_for_what_the_provider_demands(serve, upstream):
    service, call = serve(), {"id": "a", "function": {"name": "x"}}
    history = [*QUESTION["messages"], {"role": "assistant", "tool_calls": [call]}]
    for field in ("reasoning_content", "thought_signature"):

        def demand(call, field=field):
            is_there = field.encode() in call.body
            say_ok(call) if is_there else call.reply({"error": f"Missing `{field}`"}, 400)

        upstream.scripts[model.PATH] = demand
        assert service.post("/v1/chat", json={"messages": history}).json()["text"] == "ok"
