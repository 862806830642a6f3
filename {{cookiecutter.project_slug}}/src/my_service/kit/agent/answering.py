"""Ask an agent one question, from a tool, a route or a job."""

from contextlib import AsyncExitStack
from functools import partial

from ..events import Event
from ..runtime.lifespan import Runtime, open_runtimes
from ..web.exchange import Exchange, current_visit
from ..web.state import provided
from .contract import Agent, Ending, Turn
from .errand import AgentCall, Errand, is_in_a_turn
from .foreign import with_the_deadline
from .journal import Journal
from .routes import Chats


async def answer_of(agent: Agent, question: str, *, caller: str | None = None) -> str:
    """Return the agent's answer. Each call of a tool with a side effect runs at most once.

    In a tool, it is part of that turn, and shares its caller, token cap and cancellation.

    Anywhere else it is a whole turn, with APP_MAX_TURN_TOKENS of its own. In a route it has the
    request's caller, and is guarded against retries as a chat is. A job has no caller, so if the
    service has any, it must pass `caller`, or this raises `ValueError`.
    """
    text: list[str] = []

    async def keep_the_last_steps_text(event: Event) -> None:
        if event.name == "token":
            text.append(event.data["text"])
        elif event.name == "tool_call":
            text.clear()

    turn = Turn([{"role": "user", "content": question}])
    ask = partial(with_the_deadline(agent), turn, keep_the_last_steps_text)
    if not is_in_a_turn():
        ending = await _as_a_whole_turn(ask, turn, caller)
    elif caller is None:
        ending = await ask()
    else:
        raise ValueError("inside a turn, answer_of has that turn's caller, and takes no other")
    if ending.finish_reason != "stop":
        text.append(f"\n[cut off: {ending.finish_reason}]")
    return "".join(text)


async def _as_a_whole_turn(ask: AgentCall, turn: Turn, caller: str | None) -> Ending:
    visit = current_visit()
    runtime = provided(visit.scope, Runtime) if visit else next(iter(open_runtimes.values()), None)
    if runtime is None:
        raise RuntimeError("answer_of needs the service's settings: call it inside open_runtime")
    settings = runtime.settings
    if caller is None and visit is None and (settings.has_keys or settings.auth == "custom"):
        raise ValueError("outside a request, answer_of must be told whom it acts for: pass caller=")
    if caller is None:
        caller = visit.caller if visit else ""
    async with AsyncExitStack() as stack:
        if isinstance(visit, Exchange):
            repeats = provided(visit.scope, Chats).repeats
            await stack.enter_async_context(repeats.attempt(visit, turn, None))
        else:
            stack.enter_context(Journal().active())
        return await Errand(caller, None, settings.max_turn_tokens).run(ask)
