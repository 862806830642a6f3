import openai
import pytest

from my_service.demo import model
from my_service.demo.server import Call

from ..support.upstream import answer_with
from .chat import QUESTION, one_token_then, search, tools_then_report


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
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for name, value in {
        "n": 2,
        "logprobs": True,
        "logit_bias": {"1": 1},
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "response_format": {"type": "json_object"},
        "messages": image,
    }.items():
        with pytest.raises(openai.UnprocessableEntityError, match=f"body.{name}"):
            client.chat.completions.create(model="any", **{**QUESTION, name: value})
    assert not upstream.calls
