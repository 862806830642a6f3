"""The ordinary agent loop, with each model and tool call recorded as a DBOS step.

After a restart the loop runs again from the top, and a recorded step returns at once. Steps are
matched by their order, and recorded as JSON so that later code can still read them.
"""

from dataclasses import asdict, replace
from typing import Any

from dbos import DBOS

from ..agent.contract import Agent, Turn, Usage
from ..agent.deltas import Step, ToolCall
from ..agent.loop import Loop
from ..agent.toolbox import ToolResult
from ..concurrency.streams import Emit
from ..web.problems import Problem, report
from ..web.sse import Event


def with_recorded_steps(agent: Agent) -> Agent:
    if not isinstance(agent, Loop):  # Another loop has no steps to record, so it starts over.
        return agent

    async def ask_model(turn: Turn, emit: Emit[Event]) -> Step:
        replayed = True

        async def ask() -> dict[str, Any]:
            nonlocal replayed
            replayed = False
            try:
                return asdict(await agent.ask_model(turn, emit))
            except Exception as error:  # DBOS would store it, and replay it as another type.
                problem = report(error)
                return {"problem": [problem.status, problem.code, problem.detail]}

        record = await DBOS.run_step_async({"name": "model"}, ask)
        if "problem" in record:
            raise Problem(*record["problem"])
        if replayed and record["text"]:
            await emit(Event("token", {"text": record["text"]}))
        # Each call's idempotency key is in the record too, so it is the same after a restart.
        calls = [ToolCall(**call) for call in record["tool_calls"]]
        return Step(record["text"], calls, record["finish_reason"], Usage(**record["usage"]))

    async def run_tool(call: ToolCall) -> ToolResult:
        step = DBOS.reserve_step()  # Tools start in the model's order, and this needs no await.

        async def run() -> dict[str, Any]:
            return asdict(await agent.run_tool(call))

        return ToolResult(**await step.run_async({"name": "tool"}, run))

    return replace(agent, ask_model=ask_model, run_tool=run_tool)
