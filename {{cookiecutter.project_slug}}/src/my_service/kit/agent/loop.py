"""Ask the model, run the tools that it asks for side by side, and repeat until it answers."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from ..concurrency.fanout import fan_out
from ..concurrency.streams import Emit
from ..events import Event
from ..problems import Problem
from .contract import Ending, Step, ToolCall, ToolResult, Turn, Usage, wants_json
from .errand import AskModel, current_errand
from .journal import current_journal
from .toolbox import Toolbox

# A model that was only asked for JSON in its prompt may wrap it in Markdown.
_FENCE = re.compile(r"\A\s*```(?:json)?(.*)```\s*\Z", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Loop:
    """An `Agent`. It raises a `step_limit` problem if `max_steps` model calls bring no answer.

    A tool's failure goes back to the model, and the model's own failure is raised. Cancelling it
    stops the model and repeatable tools, and waits for any other tool that has started.

    Another framework's loop can be built from its methods.
    """

    ask_model: AskModel
    run_tool: Callable[[ToolCall], Awaitable[ToolResult]]
    system_prompt: str
    max_steps: int
    max_tool_calls: int

    async def __call__(self, turn: Turn, emit: Emit[Event]) -> Ending:
        usage, steps = Usage(), 0
        with current_journal().loop(turn.messages):
            turn = self.with_prompt(turn)
            while True:
                step, replayed = await self.ask(turn, emit)
                usage += step.usage
                if not step.tool_calls:
                    return Ending(step.finish_reason, usage)
                # Replayed steps are free. Otherwise a deploy that lowers the limit would fail every
                # run in flight that has already taken more.
                steps += not replayed
                turn, theirs = await self.act(turn, step, steps, emit)
                if theirs:
                    return Ending("tool_calls", usage, theirs)

    def with_prompt(self, turn: Turn) -> Turn:
        """Many chat templates allow only one system message, so the client's joins ours."""
        theirs = list(takewhile(lambda message: message["role"] == "system", turn.messages))
        prompt = "\n\n".join([self.system_prompt, *(message["content"] for message in theirs)])
        messages = [{"role": "system", "content": prompt}, *turn.messages[len(theirs) :]]
        return Turn(messages, turn.options, turn.tools)

    async def ask(self, turn: Turn, emit: Emit[Event]) -> tuple[Step, bool]:
        """Return the model's next step, and whether it comes from an earlier attempt."""

        async def emit_no_text(event: Event) -> None:
            if event.name != "token":
                await emit(event)

        is_json = wants_json(turn.options)
        ask = partial(current_errand().ask, self.ask_model)
        toolbox = getattr(self.run_tool, "__self__", None)
        name = toolbox.name if isinstance(toolbox, Toolbox) else ""
        shown = emit_no_text if is_json else emit
        step, replayed = await current_journal().step(ask, turn, shown, name)
        if is_json and step.text and not step.tool_calls:
            await emit(Event("token", {"text": _FENCE.sub(r"\1", step.text)}))
        if step.state:
            await emit(Event("state", step.state))
        return step, replayed

    async def act(
        self, turn: Turn, step: Step, steps: int, emit: Emit[Event]
    ) -> tuple[Turn, tuple[ToolCall, ...]]:
        """Run our calls in the step. Returns the next step's turn, and the client's own calls."""
        client_tools = turn.client_tool_names
        theirs = tuple(call for call in step.tool_calls if call.name in client_tools)
        await self.announce(step, 0 if theirs else steps, emit)
        ours = [call for call in step.tool_calls if call.name not in client_tools]
        results = await fan_out(partial(self.use_tool, step, emit), ours, limit=self.max_tool_calls)
        answers = map(ToolCall.answered_by, ours, results)
        return turn.after(step.as_message(), *answers), theirs

    async def announce(self, step: Step, steps: int, emit: Emit[Event]) -> None:
        """Emit the step's calls, unless `steps` leaves no model call to read the results."""
        if steps >= self.max_steps:
            detail = f"no answer after {self.max_steps} model calls"
            raise Problem(500, "step_limit", detail, {"x-should-retry": "false"})
        for call in step.tool_calls:
            await emit(Event("tool_call", call.as_event()))

    async def use_tool(self, step: Step, emit: Emit[Event], call: ToolCall) -> str:
        """Run one of the step's calls, and emit its result. Returns the words for the model."""
        if call in step.tool_calls[: self.max_tool_calls]:
            result = await self.run_tool(call)
        else:
            words = f"Error: not run, only {self.max_tool_calls} calls fit one step"
            result = await current_journal().decline(call, ToolResult("failed", words))
        await emit(Event("tool_result", {"id": call.id, "name": call.name, **vars(result)}))
        return result.content
