"""Run a tool within its timeout, and turn whatever happens into a result for the model."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio
from pydantic_core import to_json

from ..concurrency.deadlines import CallTimeout, call_timeout, stop_if_late
from ..concurrency.finishing import run_to_end
from ..concurrency.grace import stop_if_cancelled
from ..concurrency.memory import current_account
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..problems import report
from ..telemetry import traces
from ..upstream.errors import UpstreamError, upstream_fault
from ..upstream.policy import Policy
from ..upstream.retries import Retrier
from .contract import Outcome, ToolCall, ToolResult
from .errand import current_errand
from .journal import current_journal
from .registry import Context, OutcomeUnknown, Tool, ToolError

log = logging.getLogger(__name__)

_WAIT_FOR_A_TOOL = 60
_MAY_HAVE_WORKED = ". It may have taken effect all the same. Do not repeat it without checking."


@dataclass(frozen=True)
class Toolbox:
    tools: Mapping[str, Tool]
    context: Context[Any]
    policy: Policy
    max_chars: int
    name: str = ""
    """The journal tells loops apart by this, so it is stored. The main toolbox has none."""
    _retriers: dict[str, Retrier] = field(default_factory=dict)

    def only(self, *names: str) -> "Toolbox":
        """Some of the tools that it has now, for another agent."""
        tools = {name: self.tools[name] for name in names}
        return replace(self, tools=tools, name=f"some of {self.name or 'main'}")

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
        """Return the call's result. A tool's own failure is a result too, for the model to read.

        A tool that is not repeatable runs at most once, and cancelling this waits for it to end.
        Raises `RepeatRefused` if running it might repeat what an earlier attempt did.
        """
        await stop_if_cancelled()
        with current_errand().calling(call):
            if current_errand().is_approved(call):
                await self._wait_until_usable(call)
            return await self._check_and_run(call)

    async def _wait_until_usable(self, call: ToolCall) -> None:
        """A person's answer must not be wasted on an MCP server that is still starting."""
        with anyio.move_on_after(_WAIT_FOR_A_TOOL):
            while True:
                with suppress(Exception):
                    self.tools[call.name].check(call.arguments)
                    return
                await anyio.sleep(0.2)

    async def _check_and_run(self, call: ToolCall) -> ToolResult:
        journal, tool = current_journal(), self.tools.get(call.name)
        if tool is None:
            missing = self._cut(f"Error: no such tool; there are: {', '.join(self.tools)}")
            return await journal.decline(call, ToolResult("failed", missing))
        try:
            if tool.needs_approval or not tool.repeatable:
                tool.check(call.arguments)
        except Exception as error:  # It must not count as an effect, or trouble a person.
            _, text = _explain(error, has_effect=False)
            return await journal.decline(call, ToolResult("failed", self._cut(text)))
        if refusal := await current_errand().refusal(call, needs_approval=tool.needs_approval):
            return await journal.decline(call, refusal)
        run = partial(self._result, tool, call.arguments)
        if tool.repeatable:
            return await journal.run_repeatable(call, run)
        once = partial(journal.run_once, call, run, timeout=self._timeout_of(tool))
        if not tool.cancel_on_disconnect:
            return await run_to_end(once)
        await stop_if_late()  # Before it is claimed, or it would count as started.
        return await once()

    def _timeout_of(self, tool: Tool) -> float:
        return self.policy.timeout if tool.timeout is None else tool.timeout

    async def _result(self, tool: Tool, arguments: str, idempotency_key: str) -> ToolResult:
        account = current_account()
        try:
            with (
                account.part(may_refuse=tool.repeatable) if account else nullcontext(),
                stray_cancellation_fails(),
            ):
                value = await self._run(tool, arguments, idempotency_key)
        except Exception as error:
            outcome, text = _explain(error, has_effect=not tool.repeatable)
            return ToolResult(outcome, self._cut(text))
        return ToolResult("done", self._cut(_as_text(value, tool)))

    async def _run(self, tool: Tool, arguments: str, idempotency_key: str) -> object:
        name, observer = f"tool {tool.name}", self.policy.observer
        errand = current_errand()
        about_the_turn: dict[str, Any] = {"caller": errand.caller, "progress": errand.reporter()}
        context = replace(self.context, idempotency_key=idempotency_key, **about_the_turn)

        async def attempt() -> object:
            await stop_if_late()
            seconds = self._timeout_of(tool)
            about = {"operation.name": "execute_tool", "tool.name": tool.name}
            with (
                traces.gen_ai_span(f"execute_tool {tool.name}", about),
                observer.attempt(name),
                call_timeout(seconds, name),
                unwrap_single(),
            ):
                return await tool.run(arguments, context)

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


def _as_text(value: object, tool: Tool) -> str:
    try:
        return value if isinstance(value, str) else to_json(value).decode()
    except ValueError:  # The work is done. Told that it had failed, the model would do it again.
        kind = type(value).__name__
        log.warning("the tool %s returned a %s that is not JSON", tool.name, kind)
        return f"The tool ran and succeeded. Its result, a {kind}, cannot be shown as JSON."


def _explain(error: Exception, *, has_effect: bool) -> tuple[Outcome, str]:
    """What to tell the model. `has_effect` says that a tool with a side effect had started."""
    if isinstance(error, OutcomeUnknown):
        return "unknown", f"Error: {error}{_MAY_HAVE_WORKED}"
    if isinstance(error, ToolError):
        return "failed", f"Error: {error}"
    error = upstream_fault(error) or error
    problem = report(error)
    text = f"Error ({problem.code}): {problem.detail}{_MAY_HAVE_WORKED if has_effect else ''}"
    if isinstance(error, CallTimeout):
        return "timed_out", text
    # Only a refusal shows that nothing happened. A gateway's 504, or a bug, can follow a commit.
    status = error.status if isinstance(error, UpstreamError) else problem.status
    refused = status is not None and 400 <= status < 500
    return "unknown" if has_effect and not refused else "failed", text
