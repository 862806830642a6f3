"""What providers attach to a step with a tool call, and demand back. None is a recording: each
follows its provider's documentation, or the source of an SDK."""

from my_service.demo import model

from .strict import strictly

CALL = {
    "index": 0,
    "id": "c0",
    "function": {"name": "search", "arguments": '{"source": "docs", "query": "x"}'},
}
SIGNATURE = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
DETAIL = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
SECRET = {"type": "reasoning.encrypted", "index": 1, "data": "ZW5j"}

# Name: the deltas before the call, what is on the call, and what must be on the message.
DIALECTS = {
    "Gemini": ([], SIGNATURE, {}),
    "DeepSeek, Moonshot, Z.AI": (
        [{"reasoning_content": each, "content": None} for each in ("", "ha", "ha")],
        {},
        {"reasoning_content": "haha"},
    ),
    "Ollama, vLLM, Groq": ([{"reasoning": "hmm", "channel": "analysis"}], {}, {"reasoning": "hmm"}),
    "OpenRouter": (
        [
            {"reasoning_details": [DETAIL | {"text": "one ", "signature": ""}]},
            {"reasoning_details": [DETAIL | {"text": "two"}]},
            {"reasoning_details": [DETAIL | {"signature": "c2ln"}, SECRET]},
        ],
        {},
        {"reasoning_details": [DETAIL | {"text": "one two", "signature": "c2ln"}, SECRET]},
    ),
    "LiteLLM": (
        [
            {"thinking_blocks": [{"type": "thinking", "thinking": "hmm", "signature": None}]},
            {"thinking_blocks": [{"type": "thinking", "thinking": "", "signature": "c2ln"}]},
        ],
        {"provider_specific_fields": {"thought_signature": "c2ln"}},
        {"thinking_blocks": [{"type": "thinking", "thinking": "hmm", "signature": "c2ln"}]},
    ),
}


def speaking(dialect):
    """It calls a tool, and then answers "ok" only to a history that has all that it attached."""
    deltas, on_call, on_message = DIALECTS[dialect]

    def script(call):
        steps = [each for each in call.json["messages"] if "tool_calls" in each]
        if not steps:
            model.begin(call)
            for fields in [*deltas, {"tool_calls": [CALL | on_call]}]:
                call.write(model.delta(**fields))
            return model.finish(call, "tool_calls")
        [made] = steps[0].pop("tool_calls")
        whole = steps[0] == {"role": "assistant", "content": None, **on_message}
        if whole and made == {
            "id": "c0",
            "type": "function",
            "function": CALL["function"],
            **on_call,
        }:
            return model.say(call, "ok")
        return call.reply({"error": "what was attached has not come back"}, 400)

    return strictly(script)
