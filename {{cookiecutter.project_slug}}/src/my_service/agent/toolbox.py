"""Run a tool within its timeout, and turn whatever happens into a result for the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from pydantic_core import to_json

from ..concurrency.deadlines import CallTimeout, call_timeout, stop_if_late
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..upstream.client import Policy
from ..upstream.retries import Retrier
from ..web.problems import report
from .deltas import ToolCall
from .registry import Context, Tool, ToolError


@dataclass(frozen=True)
class ToolResult:
    outcome: Literal["done", "failed", "timed_out"]
    content: str


@dataclass(frozen=True)
class Toolbox:
    tools: Mapping[str, Tool]
    context: Context
    policy: Policy
    max_chars: int
    _retriers: dict[str, Retrier] = field(default_factory=dict)

    def schemas(self) -> list[dict[str, Any]]:
        return [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in self.tools.values()
        ]

    async def run(self, call: ToolCall) -> ToolResult:
        """A failure is the model's to read. Only cancellation propagates."""
        try:
            with stray_cancellation_fails():
                value = await self._run(call)
            text = value if isinstance(value, str) else to_json(value).decode()
            return ToolResult("done", self._cut(text))
        except ToolError as error:
            return ToolResult("failed", self._cut(f"Error: {error}"))
        except Exception as error:
            problem = report(error)
            text = self._cut(f"Error ({problem.code}): {problem.detail}")
            return ToolResult("timed_out" if isinstance(error, CallTimeout) else "failed", text)

    async def _run(self, call: ToolCall) -> object:
        tool = self.tools.get(call.name)
        if tool is None:
            raise ToolError(f"no such tool; there are: {', '.join(self.tools)}")
        name, observer = f"tool {tool.name}", self.policy.observer
        context = replace(self.context, idempotency_key=call.idempotency_key)

        async def attempt() -> object:
            await stop_if_late()
            seconds = self.policy.timeout if tool.timeout is None else tool.timeout
            with observer.attempt(name, {}), call_timeout(seconds, name), unwrap_single():
                return await tool.run(call.arguments, context)

        if not tool.repeatable:
            return await attempt()
        if name not in self._retriers:
            self._retriers[name] = Retrier(self.policy.attempts, partial(observer.retry, name))
        return await self._retriers[name].run(attempt)

    def _cut(self, text: str) -> str:
        if len(text) > self.max_chars:
            note = f"[truncated: this is the first {self.max_chars} of {len(text)} characters]"
            text = f"{text[: self.max_chars]}\n{note}"
        return text.encode(errors="replace").decode()  # A lone surrogate cannot go into JSON.
