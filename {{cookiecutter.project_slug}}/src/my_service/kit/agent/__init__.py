"""The agent loop, its model and tools, and its HTTP routes. A service's own code needs these."""

from .answering import answer_of
from .contract import Agent, Ending, Step, Turn, Usage
from .loop import Loop
from .messages import Messages
from .opening import open_model, open_toolbox
from .registry import Context, OutcomeUnknown, Registry, ToolError
from .routes import Chats, run_turn

__all__ = [
    "Agent",
    "Chats",
    "Context",
    "Ending",
    "Loop",
    "Messages",
    "OutcomeUnknown",
    "Registry",
    "Step",
    "ToolError",
    "Turn",
    "Usage",
    "answer_of",
    "open_model",
    "open_toolbox",
    "run_turn",
]
