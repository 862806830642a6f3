"""Put the agent together. To use another loop, return that from `open_agent`."""

from ..kit import Runtime
from ..kit.agent import Agent, Loop, open_model, open_toolbox
from ..service import Resources
from ..settings import Settings
from .prompt import system_prompt
from .tools import Context, tool


async def open_agent(runtime: Runtime[Settings], resources: Resources) -> Agent:
    toolbox = await open_toolbox(runtime, tool, Context(resources), main=True)
    return Loop(
        ask_model=await open_model(runtime, toolbox),
        run_tool=toolbox.run,
        system_prompt=system_prompt(resources),
        max_steps=runtime.settings.max_steps,
        max_tool_calls=runtime.settings.max_tool_calls,
    )
