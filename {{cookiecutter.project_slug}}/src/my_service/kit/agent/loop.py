"""Ask the model, run the tools that it asks for side by side, and repeat until it answers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import takewhile

from ..concurrency.fanout import fan_out
from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem
from .contract import Ending, Message, Step, ToolCall, ToolResult, Turn, Usage
from .journal import current_journal


@dataclass(frozen=True, kw_only=True)
class Loop:
    """An `Agent`. It raises a `step_limit` problem if `max_steps` model calls bring no answer.

    A tool's failure goes back to the model, and the model's own failure is raised. Cancelling it
    stops the model and repeatable tools, and waits for any other tool that has started.
    """

    ask_model: Callable[[Turn, Emit[Event]], Awaitable[Step]]
    run_tool: Callable[[ToolCall], Awaitable[ToolResult]]
    system_prompt: str
    max_steps: int
    max_tool_calls: int

    async def __call__(self, turn: Turn, emit: Emit[Event]) -> Ending:
        journal, messages = current_journal(), self._with_prompt(turn.messages)
        usage, steps_left = Usage(), self.max_steps
        with journal.loop(turn.messages):
            while True:
                step, replayed = await journal.step(
                    self.ask_model, Turn(messages, turn.options), emit
                )
                usage += step.usage
                if not step.tool_calls:
                    return Ending(step.finish_reason, usage)
                # Replayed steps are free. Otherwise a deploy that lowers the limit would fail every
                # run in flight that has already taken more.
                if not replayed:
                    steps_left -= 1
                if not steps_left:  # Checked before the tools run: no model call would read them.
                    detail = f"no answer after {self.max_steps} model calls"
                    raise Problem(500, "step_limit", detail, {"x-should-retry": "false"})
                messages.append(step.as_message())
                messages += await self._use_tools(step.tool_calls, emit)

    def _with_prompt(self, given: list[Message]) -> list[Message]:
        """Many chat templates allow only one system message, so the client's joins ours."""
        theirs = list(takewhile(lambda message: message["role"] == "system", given))
        prompt = "\n\n".join([self.system_prompt, *(message["content"] for message in theirs)])
        return [{"role": "system", "content": prompt}, *given[len(theirs) :]]

    async def _use_tools(self, calls: list[ToolCall], emit: Emit[Event]) -> list[Message]:
        allowed = {call.id for call in calls[: self.max_tool_calls]}
        refusal = ToolResult("failed", f"Error: not run, only {len(allowed)} calls fit one step")

        async def use(call: ToolCall) -> Message:
            if call.id in allowed:
                result = await self.run_tool(call)
            else:
                result = await current_journal().decline(call, refusal)
            await emit(Event("tool_result", {"id": call.id, "name": call.name, **vars(result)}))
            return call.answered_by(result.content)

        for call in calls:
            await emit(
                Event("tool_call", {"id": call.id, "name": call.name, "arguments": call.arguments})
            )
        return await fan_out(use, calls, limit=self.max_tool_calls)
