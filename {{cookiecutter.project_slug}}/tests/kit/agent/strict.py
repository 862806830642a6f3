"""A model server that applies every rule about history that some real one does."""

import json
import re


def objection_to(messages):
    previous, waiting, seen = "system", [], {""}
    for place, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "system":
            if place:
                return "the system message must come first"
            continue
        allowed = {"system": ["user"], "user": ["assistant"], "assistant": ["user"]}
        if role not in (["tool"] if waiting else allowed.get(previous, ["assistant"])):
            return f"{role} cannot follow {previous}"
        if role == "tool":
            if message["tool_call_id"] not in waiting:
                return "a result has no call"
            waiting.remove(message["tool_call_id"])
        if (
            message.get("tool_calls") == []
            or content == ""
            or not (content or "tool_calls" in message)
        ):
            return "a message is empty"
        for call in message.get("tool_calls", ()):
            if call["id"] in seen:
                return "an id is empty or repeated"
            seen.add(call["id"])
            waiting.append(call["id"])
            if not re.fullmatch(r"[\w-]{1,64}", call["function"]["name"]):
                return "a tool's name is not valid"
            if not isinstance(json.loads(call["function"]["arguments"]), dict):
                return "arguments must be an object"
        if "provider_state" in message:
            return "extra inputs are not permitted"
        previous = role
    return "a call has no result" if waiting else None


def strictly(script):
    def check(call):
        objection = objection_to(call.json["messages"])
        call.reply({"error": objection}, 400) if objection else script(call)

    return check
