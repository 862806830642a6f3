"""How a model step or a tool call is written in a journal, and the key that finds it again.

Keys come from content and never from order. After a deploy the loop may make other calls, or make
them in another order, and one call must never be given another's result.

Records and keys are a stored format: runs in flight depend on them.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic_core import from_json, to_json

from .contract import Message, Step, ToolCall, ToolResult, Usage

Record = dict[str, Any]
"""JSON. Its `result` is None while a tool has started and not ended."""


def digest(*parts: object) -> str:
    return hashlib.sha256(to_json(parts)).hexdigest()[:32]


def question_key(messages: list[Message], within: str = "") -> str:
    """The first half of a step's key. It leaves out the system prompt, which deploys change."""
    return digest(within, [each for each in messages if each["role"] != "system"])


def prompt_key(messages: list[Message]) -> str:
    return digest([each for each in messages if each["role"] == "system"])[:16]


def call_key(job: str, call: ToolCall, occurrence: int, within: str = "") -> str:
    """Also the tool's idempotency key. `occurrence` counts the same call made before it."""
    arguments = call.arguments
    with suppress(ValueError):  # Models vary the spacing and the order of keys.
        arguments = json.dumps(from_json(arguments), sort_keys=True)
    return digest(job, within, call.name, arguments, occurrence)


def step_record(step: Step) -> Record:
    return {"result": asdict(step)}


def step_from(result: dict[str, Any]) -> Step:
    calls = [ToolCall(**call) for call in result["tool_calls"]]
    usage, state = Usage(**result["usage"]), result.get("state", {})
    return Step(result["text"], calls, result["finish_reason"], usage, state)


def call_record(call: ToolCall, idempotency_key: str, within: str = "") -> Record:
    return {**asdict(call), "idempotency_key": idempotency_key, "within": within, "result": None}


def with_result(record: Record, result: ToolResult) -> Record:
    return {**record, "result": asdict(result)}
