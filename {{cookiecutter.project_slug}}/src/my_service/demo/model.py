"""A scripted model that speaks OpenAI's streaming format, and pieces for scripting others."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from ..kit.agent.contract import text_of
from .server import Call, Script

PATH = "/v1/chat/completions"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def frame(chunk: object) -> bytes:
    return b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=False).encode()


def delta(finish_reason: str | None = None, **fields: object) -> bytes:
    return frame({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def begin(call: Call) -> None:
    call.start({"content-type": "text/event-stream"})


def finish(call: Call, reason: str = "stop") -> None:
    call.write(delta(reason) + frame({"choices": [], "usage": USAGE}) + b"data: [DONE]\n\n")
    call.end()


def say(call: Call, text: str, pause: float = 0) -> None:
    begin(call)
    for token in re.findall(r"\s*\S+", text):
        call.write(delta(content=token))
        if pause:
            call.pause(pause)
    finish(call)


def ask_for(call: Call, tools: Iterable[tuple[str, Mapping[str, object]]], text: str = "") -> None:
    begin(call)
    if text:
        call.write(delta(content=text))
    for index, (name, arguments) in enumerate(tools):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call.write(delta(tool_calls=[{"index": index, "id": f"c{index}", "function": function}]))
    finish(call, "tool_calls")


def tool_results(call: Call) -> list[str]:
    """The results that came after the last user message."""
    results: list[str] = []
    for message in call.json["messages"]:
        if message["role"] == "user":
            results.clear()
        elif message["role"] == "tool":
            results.append(message["content"])
    return results


def scripted(sources: Sequence[str] = ()) -> Script:
    """Search each source, then answer. "stall" stops mid-answer; "forever" never answers."""

    def model(call: Call) -> None:
        asked = [text_of(m) for m in call.json["messages"] if m["role"] == "user"]
        question = asked[-1][:200] if asked else ""
        words, results = question.lower().split(), tool_results(call)
        call.pause(0.3)
        if "stall" in words:
            begin(call)
            call.write(delta(content="Let me think about"))
            call.hang()
        # [storage:start]
        elif "refund" in words and b'"demo_refund"' in call.body:
            if results:
                say(call, f"The tool said: {results[0]}", pause=0.03)
            else:
                ask_for(call, [("demo_refund", {"order": words[-1]})])
        # [storage:end]
        elif sources and ("forever" in words or not results):
            ask_for(call, [("search", {"source": name, "query": question}) for name in sources])
        else:
            answered = sum(not result.startswith("Error") for result in results)
            text = (
                f"I am a scripted model. I asked {len(results)} sources side by side, and "
                f"{answered} answered. Each call had its own timeout, inside one budget for the "
                "whole request."
            )
            say(call, text, pause=0.03)

    return model
