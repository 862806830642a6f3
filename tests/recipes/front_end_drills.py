"""Copied into a generated project that has the AI SDK and AG-UI recipes. `make test-live` has their
real clients."""

import json

from acme_agent.demo import model
from acme_agent.demo.server import Call

from .kit.agent.chat import one_token_then, search, tools_then_report

BODIES = {
    "/v1/ui/chat": {"messages": [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}]},
    "/v1/ag-ui": {"threadId": "t", "runId": "r", "messages": [{"role": "user", "content": "Hi"}]},
}


def kinds(client, path):
    lines = client.post(path, json=BODIES[path]).text.splitlines()
    return " ".join(json.loads(line[6:])["type"] for line in lines if line.startswith("data: {"))


def test_both_encode_a_turn_and_its_failure(client, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    assert [kinds(client, path) for path in BODIES] == [
        "tool-input-available tool-output-available text-start text-delta text-end finish",
        "RUN_STARTED TOOL_CALL_START TOOL_CALL_ARGS TOOL_CALL_END TOOL_CALL_RESULT"
        " TEXT_MESSAGE_START TEXT_MESSAGE_CONTENT TEXT_MESSAGE_END RUN_FINISHED",
    ]
    upstream.scripts[model.PATH] = one_token_then(Call.cut)
    assert [kinds(client, path).split()[-1] for path in BODIES] == ["error", "RUN_ERROR"]
    for path, body in BODIES.items():
        assert client.post(path, json=body | {"messages": [{}]}).status_code == 422
