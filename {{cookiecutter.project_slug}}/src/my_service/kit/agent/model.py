"""One step of a model, through any API: its history mended, a fallback, and its tokens counted."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio

from ..concurrency.deadlines import CallTimeout, time_left
from ..concurrency.streams import Emit
from ..events import Event
from ..problems import report
from ..telemetry import metrics, traces
from ..upstream.errors import UpstreamError
from .contract import Step, Turn
from .models.api import Api, Question
from .models.failures import as_problem
from .models.history import mended
from .toolbox import Toolbox

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    api: Api
    tool_schemas: Callable[[], list[dict[str, Any]]]
    fallback: Api | None = None
    fallback_after: float = 30

    def offering(self, toolbox: Toolbox) -> "Model":
        """The same model and connections, with other tools."""
        return replace(self, tool_schemas=toolbox.schemas)

    async def __call__(self, turn: Turn, emit: Emit[Event]) -> Step:
        """Emit the text as it comes. Once any has been, neither a retry nor the fallback follows.

        Raises `context_too_long` and `overloaded` problems, `UpstreamError` and `CallTimeout`.
        """
        try:
            step = await self._ask_either(turn, emit)
        except UpstreamError as error:
            if (problem := as_problem(error)) is None:
                raise
            report(error)
            raise problem from error
        if step.tool_calls and turn.options.get("tool_choice") == "none":  # Some servers ignore it.
            return Step(step.text, [], "stop", step.usage)
        return step

    async def _ask_either(self, turn: Turn, emit: Emit[Event]) -> Step:
        messages, (tools, options) = mended(turn.messages), _offer(turn, self.tool_schemas())
        if self.fallback is not None:
            has_emitted = False

            def on_progress(emits: bool) -> None:
                nonlocal has_emitted
                has_emitted, patience.deadline = has_emitted or emits, math.inf

            # Half of the time that is left is kept for the fallback.
            with anyio.move_on_after(min(self.fallback_after, time_left() / 2)) as patience:
                try:
                    return await _ask(
                        self.api, Question(messages, tools, options, emit, on_progress)
                    )
                except (UpstreamError, CallTimeout) as error:
                    if has_emitted:
                        raise
                    report(error)
            if has_emitted:  # The timer fired just as the first token came.
                raise CallTimeout("model", self.fallback_after)
            reason = "slow" if patience.cancelled_caught else "failed"
            log.warning("using the fallback model", extra={"reason": reason})
            metrics.fallbacks.labels(reason).inc()
        question = Question(messages, tools, options, emit, lambda emits: None)
        return await _ask(self.fallback or self.api, question)


def _offer(
    turn: Turn, own: Sequence[dict[str, Any]]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A client's tool hides ours of the same name. If it requires a call, it means to its own."""
    theirs = turn.client_tool_names
    only_theirs = theirs and turn.options.get("tool_choice") == "required"
    tools = [each for each in own if not (only_theirs or each["function"]["name"] in theirs)]
    tools += turn.tools
    if turn.options.get("tool_choice") == "none" and not any(
        "tool_calls" in message for message in turn.messages
    ):
        tools = []  # With calls in the history, Anthropic insists on having them.
    about_tools = () if tools else ("tool_choice", "parallel_tool_calls")  # Refused without any.
    return tools, {name: each for name, each in turn.options.items() if name not in about_tools}


async def _ask(api: Api, question: Question) -> Step:
    about = {"operation.name": "chat", "provider.name": api.provider, "request.model": api.name}
    with traces.gen_ai_span(f"chat {api.name}", about, is_remote=True) as span:
        step, cached, reasoning = await api.ask(question)
        span.set_attribute("gen_ai.usage.input_tokens", step.usage.prompt_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", step.usage.completion_tokens)
        span.set_attribute("gen_ai.response.finish_reasons", [step.finish_reason])
    counts = step.usage.prompt_tokens, step.usage.completion_tokens, cached, reasoning
    for kind, count in zip(("input", "output", "cached", "reasoning"), counts, strict=True):
        if count:
            metrics.tokens.labels(api.name, kind).inc(count)
    return step
