import inspect

import openai
import pytest
from pydantic import BaseModel

from my_service.demo import model
from my_service.demo.server import Call

from ..support.upstream import answer_with, in_turn
from .chat import QUESTION, one_token_then, results, search, tools_then_report
from .refunds import add_refund, refunds
from .strict import strictly


@pytest.fixture
def client(serve):
    service = serve(api_keys="key", max_attempts=1)
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="key", max_retries=0) as client:
        yield client


def test_plain_with_parts_and_sampling(client, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    [listed] = client.models.list()
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    options = {"temperature": 0, "top_p": 0.5, "stop": ["x"], "seed": 3, "max_tokens": 9}
    messages = [{"role": "developer", "content": "c"}, {"role": "user", "content": parts}]
    reply = client.chat.completions.create(model=listed.id, messages=messages, **options)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("ok", 30)
    sent = upstream.calls[-1].json
    assert options.items() <= sent.items()
    assert sent["messages"][0]["content"].endswith("\n\nc")
    assert sent["messages"][1] == {"role": "user", "content": "a\nb"}
    history = [*messages, reply.choices[0].message.model_dump(), *QUESTION["messages"]]
    assert client.chat.completions.create(model="any", messages=history).choices[0].message.content


def test_streamed_with_usage(client, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="any", stream_options=usage, **QUESTION) as stream:
        reply = stream.get_final_completion()
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "ok")
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert reply.usage.total_tokens == 30
    history = [*QUESTION["messages"], choice.message, *QUESTION["messages"]]
    assert client.chat.completions.create(model="any", messages=history).choices[0].message.content


def test_the_sdk_raises_errors_mid_stream_too(client, upstream):
    create = client.chat.completions.create
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    upstream.scripts[model.PATH] = answer_with(500)
    with pytest.raises(openai.InternalServerError) as caught:
        create(model="any", stream=True, **QUESTION)
    assert (caught.value.status_code, caught.value.code) == (502, "upstream_error")

    upstream.scripts[model.PATH] = one_token_then(Call.end)
    with create(model="any", stream=True, **QUESTION) as stream:
        assert next(stream).choices[0].delta.content == "one"
        with pytest.raises(openai.APIError, match="before the answer was finished") as caught:
            next(stream)
    assert caught.value.code == "upstream_error"


def test_an_unsupported_parameter_is_refused_by_name(client, upstream):
    on_its_disk = {"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}
    for name, value in {
        "n": 2,
        "logprobs": True,
        "modalities": ["audio"],
        "tools": [{"type": "web_search"}],
        "web_search_options": {},
        "messages": [{"role": "user", "content": [on_its_disk]}],
    }.items():
        with pytest.raises(openai.UnprocessableEntityError, match=f"body.{name}"):
            client.chat.completions.create(model="any", **{**QUESTION, name: value})
    assert not upstream.calls


def test_images_files_nulls_and_a_tool_history_are_taken(client, upstream):
    upstream.scripts[model.PATH] = strictly(lambda call: model.say(call, "ok"))
    parts = [
        {"type": "text", "text": "a"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}},
        {
            "type": "file",
            "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AA"},
        },
    ]
    call = {"id": "a", "type": "function", "function": {"name": "x", "arguments": "{}"}}
    history = [
        {"role": "user", "content": parts, "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "1"}]},
        *QUESTION["messages"],
    ]
    optional = inspect.signature(client.chat.completions.create).parameters.keys() - {
        "model",
        "messages",
    }
    nulls = dict.fromkeys(optional) | {"tool_choice": "none"}
    client.chat.completions.create(model="any", messages=history, extra_body=nulls)
    sent = upstream.calls[0].json
    assert (sent["messages"][1]["content"], sent["tool_choice"]) == (parts, "none")
    assert sent["messages"][2:4] == [history[1], {**history[2], "content": "1"}]
    assert client.models.retrieve("org/support").id == "org/support"


def test_parse_gets_only_the_json_answer(client, upstream):
    class City(BaseModel):
        name: str

    upstream.scripts[model.PATH] = in_turn(
        lambda call: model.ask_for(call, [search("docs")], text="Let me look."),
        lambda call: model.say(call, '```json\n{"name": "Paris"}\n```'),
    )
    reply = client.chat.completions.parse(model="any", response_format=City, **QUESTION)
    assert reply.choices[0].message.parsed == City(name="Paris")
    assert upstream.calls[-1].json["response_format"]["json_schema"]["strict"] is True


READ_FILE = {"type": "function", "function": {"name": "read_file"}}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_to_the_clients_tool_goes_back_to_it_and_ours_stay_done(client, upstream, streamed):
    def complete(messages):
        options = {"model": "any", "messages": messages, "tools": [READ_FILE]}
        if not streamed:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    upstream.scripts[model.PATH] = strictly(
        tools_then_report(search("docs"), ("read_file", {"path": "a"}))
    )
    choice = complete(QUESTION["messages"])
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"path": "a"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "its text"}
    assert complete([*QUESTION["messages"], choice.message, result]).message.content == "ok"
    assert results(upstream) == ['{"from":"docs","q":"x"}', "its text"]
    assert len(upstream.calls_to("/docs")) == 1


def test_a_forced_choice_binds_only_the_first_step_and_prefers_the_clients_tools(client, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    client.chat.completions.create(model="any", tool_choice="required", **QUESTION)
    assert [c.json.get("tool_choice") for c in upstream.calls_to(model.PATH)] == ["required", None]
    upstream.scripts[model.PATH] = tools_then_report(("read_file", {}))
    client.chat.completions.create(
        model="any", tools=[READ_FILE], tool_choice="required", **QUESTION
    )
    assert upstream.calls[-1].json["tools"] == [READ_FILE]


def test_if_the_record_of_our_tools_is_lost_none_runs_again(serve, upstream):
    call = {"id": "call_used_lost", "function": {"name": "read_file"}}
    history = [*QUESTION["messages"], {"role": "assistant", "tool_calls": [call]}]
    upstream.scripts[model.PATH] = lambda call: model.ask_for(call, [("refund", {"order": "1"})])
    history.append({"role": "tool", "tool_call_id": call["id"], "content": "its text"})
    reply = serve(add_refund).post("/v1/chat/completions", json={"messages": history})
    assert (reply.json()["code"], refunds(upstream)) == ("repeat_refused", [])


def test_our_tools_stay_done_through_a_long_turn_whose_calls_the_client_shortens(serve, upstream):
    def script(call):
        is_refunded = b'"name":"refund","arguments"' in call.body
        wanted = ("read_file", "{broken") if is_refunded else ("refund", '{"order": "1"}')
        function = dict(zip(("name", "arguments"), wanted, strict=True))
        model.begin(call)
        call.write(model.delta("tool_calls", tool_calls=[{"function": function}], reasoning="r"))
        call.end()

    upstream.scripts[model.PATH] = strictly(script)
    service, history = serve(add_refund), [*QUESTION["messages"]]
    for _ in range(40):
        body = {"messages": history, "tools": [READ_FILE]}
        message = service.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
        [call] = message["tool_calls"]
        assert call["function"]["arguments"] == "{broken"
        call["function"]["arguments"] = '{"cut": 1}'
        history += [message, {"role": "tool", "tool_call_id": call["id"], "content": "its text"}]
    assert (len(refunds(upstream)), upstream.calls[-1].body.count(b"cut")) == (1, 39)


def test_options_bind_a_server_that_ignores_them_a_key_and_a_retry(serve, upstream):
    service, key = serve(add_refund), {"idempotency-key": "a"}
    upstream.scripts[model.PATH] = tools_then_report(("refund", {"order": "1"}))
    body = QUESTION | {"tool_choice": "none"}
    assert service.post("/v1/chat/completions", json=body, headers=key).status_code == 200
    assert (refunds(upstream), "tools" in upstream.calls[0].json) == ([], False)
    assert service.post("/v1/chat/completions", json=QUESTION, headers=key).status_code == 422

    upstream.scripts[model.PATH] = in_turn(one_token_then(Call.cut), lambda c: model.say(c, "{}"))
    body = QUESTION | {"response_format": {"type": "json_object"}}
    [choice] = service.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == "{}"
