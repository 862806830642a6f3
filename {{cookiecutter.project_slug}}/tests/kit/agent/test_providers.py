"""The other APIs, against servers that speak each one's wire format."""

import json

import anyio
import pytest

from my_service.demo.server import Call
from my_service.kit import Problem, UpstreamError
from my_service.kit.agent import Turn
from my_service.kit.agent.errand import Errand
from my_service.kit.agent.journal import Journal
from my_service.kit.concurrency.signals import Stop
from my_service.kit.runtime.environment import as_variables, load_settings
from my_service.kit.runtime.lifespan import Runtime

from ..fixture.app import open_resources
from ..fixture.resources import Settings
from ..fixture.tools import open_agent
from ..support.upstream import answer_with, assert_released, in_turn
from .chat import QUESTION

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.xdist_group("providers"),  # The SDKs import slowly.
    pytest.mark.filterwarnings("ignore:Model .* (is deprecated|.*retired)"),  # Each is, one day.
]

ARGUMENTS = {"source": "docs", "query": "x"}


@pytest.fixture
def anyio_backend(backend):
    return backend


def anthropic(calls_a_tool):
    usage = {"input_tokens": 10, "output_tokens": 0}
    start = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    blocks = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": "ok"}])]
    if calls_a_tool:
        thoughts = [{"type": "thinking_delta", "thinking": "hmm"}]
        thoughts += [{"type": "signature_delta", "signature": "c2lnbmVk"}]
        use = {"type": "tool_use", "id": "t1", "name": "search", "input": {}}
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thoughts)]
        blocks += [(use, [{"type": "input_json_delta", "partial_json": json.dumps(ARGUMENTS)}])]
    yield {"type": "message_start", "message": start | {"usage": usage}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if calls_a_tool else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def google(calls_a_tool):
    call = {"functionCall": {"name": "search", "args": ARGUMENTS}, "thoughtSignature": "c2lnbmVk"}
    parts = [{"text": "hmm", "thought": True}, call] if calls_a_tool else [{"text": "ok"}]
    for part in parts:
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}}], "modelVersion": "m"}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    last = {"content": {"role": "model", "parts": [{"text": ""}]}, "finishReason": "STOP"}
    yield {"candidates": [last], "usageMetadata": usage}


def responses(calls_a_tool):
    response = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    if calls_a_tool:
        thought = {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "encrypted_content": "c2lnbmVk",
        }
        yield {"type": "response.output_item.added", "output_index": 0, "item": thought}
        place = {"item_id": "rs_1", "output_index": 0, "summary_index": 0}
        yield {"type": "response.reasoning_summary_text.delta", "delta": "hmm", **place}
        yield {"type": "response.output_item.done", "output_index": 0, "item": thought}
        call = {"type": "function_call", "id": "fc_1", "call_id": "t1", "name": "search"}
        call["arguments"] = json.dumps(ARGUMENTS)
        yield {"type": "response.output_item.added", "output_index": 1, "item": call}
    else:
        place = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
        yield {"type": "response.output_text.delta", "delta": "ok", **place}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    yield {
        "type": "response.completed",
        "response": response | {"status": "completed", "usage": usage},
    }


APIS = {
    "anthropic": (anthropic, "claude-sonnet-4-5", "/v1/messages", "authorization"),
    "google": (
        google,
        "gemini-3-pro",
        "/v1beta/models/gemini-3-pro:streamGenerateContent",
        "x-goog-api-key",
    ),
    "responses": (responses, "gpt-5", "/responses", "authorization"),
}


def sending(events, then=Call.end):
    def script(call):
        call.start({"content-type": "text/event-stream"})
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            call.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        then(call)

    return script


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
async def ask(api, upstream, app_settings):
    """Returns the turn's ending and its events."""

    async def ask(messages=QUESTION["messages"], **options):
        async def emit(event):
            ask.events.append(event)

        ask.events = []
        with Journal().active():
            return await Errand().run(lambda: agent(Turn(messages, options), emit))

    given = {"model_api": api, "model_url": upstream.url, "model_name": APIS[api][1]}
    given |= {"model_api_key": "hunter2", "model_idle_timeout": 3, "model_options": {"extra": 1}}
    runtime = Runtime(
        load_settings(Settings, as_variables(app_settings | given)), Stop(waits=0, cleanup=0)
    )
    async with runtime._stack:
        agent = await open_agent(runtime, await open_resources(runtime))
        yield ask


async def test_a_turn_with_a_tool_a_signature_an_image_and_a_schema(api, ask, upstream):
    events, _, path, key_header = APIS[api]
    upstream.scripts[path] = in_turn(
        answer_with(503), sending(events(True)), sending(events(False))
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1hZ2Uh"}}
    question = [{"role": "user", "content": [{"type": "text", "text": "what?"}, image]}]
    ending = await ask(question, max_tokens=2345)
    names = ["reasoning", "state", "tool_call", "tool_result", "token"]
    assert [event.name for event in ask.events] == names
    assert (ending.finish_reason, ending.usage.total_tokens) == ("stop", 30)
    *_, last = calls = upstream.calls_to(path)
    assert len(calls) == 3
    for wanted in (b"c2lnbmVk", b"aW1hZ2Uh", b"Help.", b"2345", b'"extra": 1', b"from"):
        assert wanted in last.body
    assert "hunter2" in last.headers[key_header]

    upstream.scripts[path] = sending(events(False))
    schema = {"type": "object", "properties": {"a_city": {"type": "string"}}}
    await ask(
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    )
    assert b"a_city" in upstream.calls[-1].body


async def test_errors_and_cancellation_are_ours(api, ask, upstream):
    events, _, path, _ = APIS[api]
    too_long = {
        "error": {"code": 400, "type": "invalid_request_error", "message": "prompt is too long"}
    }
    upstream.scripts[path] = lambda call: call.reply(too_long, 400)
    with pytest.raises(Problem, match="too long"):
        await ask()
    upstream.scripts[path] = lambda call: call.reply({"error": {"message": "bad key hunter2"}}, 401)
    with pytest.raises(UpstreamError, match="model answered 401") as caught:
        await ask()
    assert "bad key ***" in caught.value.reason

    up_to_the_text = [*events(False)][: -3 if api == "anthropic" else -1]
    upstream.calls.clear()
    upstream.scripts[path] = sending(up_to_the_text)
    with pytest.raises(UpstreamError):
        await ask()
    assert len(upstream.calls) == 1

    upstream.scripts[path] = sending(up_to_the_text, then=Call.hang)
    with anyio.move_on_after(0.5):
        await ask()
    assert ask.events == [("token", {"text": "ok"})]
    await anyio.to_thread.run_sync(assert_released, [upstream.calls[-1]])
