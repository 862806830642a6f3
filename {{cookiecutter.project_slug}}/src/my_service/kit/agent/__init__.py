"""The agent loop, its model and tools, and its HTTP routes. A service's own code needs these."""

from .contract import Agent, Ending, Turn, Usage
from .loop import Loop
from .opening import open_model, open_toolbox
from .registry import Context, OutcomeUnknown, Registry, ToolError
from .routes import Chats

__all__ = [
    "Agent",
    "Chats",
    "Context",
    "Ending",
    "Loop",
    "OutcomeUnknown",
    "Registry",
    "ToolError",
    "Turn",
    "Usage",
    "open_model",
    "open_toolbox",
]
