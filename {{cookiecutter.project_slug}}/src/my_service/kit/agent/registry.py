"""Make a tool out of a typed function. pydantic gives its schema and checks its calls."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar, get_origin, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from ..concurrency.threads import BoundedThreads

Resources = TypeVar("Resources")
Function = TypeVar("Function", bound=Callable[..., object])

_THREADS_FOR_EACH_TOOL = 16


class ToolError(Exception):
    """The model sees this one's message. Of other errors it learns only that they happened."""


class OutcomeUnknown(ToolError):
    """The tool cannot tell whether its side effect happened, so the call is not made again."""


async def _tell_nobody(text: str) -> None:
    pass


@dataclass(frozen=True)
class Context(Generic[Resources]):
    """A tool is given this if it has a parameter of this type, or of a subclass."""

    resources: Resources
    """Whatever the service opened at start-up."""
    idempotency_key: str = ""
    """The same for every attempt at this call. Pass it on with any side effect."""
    _: KW_ONLY
    caller: str = ""
    """Who is asking: what `identify` returned for the chat, or for the start of the run."""
    progress: Callable[[str], Awaitable[None]] = _tell_nobody
    """`await context.progress(text)` tells the client, and not the model."""


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[str, Context[Any]], Awaitable[object]]
    """Takes the arguments as the model wrote them."""
    check: Callable[[str], object] = lambda arguments: None
    """Raises `ToolError` if `run` would refuse these arguments without doing anything."""
    timeout: float | None = None
    repeatable: bool = False
    needs_approval: bool = False
    cancel_on_disconnect: bool = False
    """Stop it when its client leaves, although it is not repeatable."""


class Registry(dict[str, Tool]):
    """Tools by name. Call it for a decorator: `tool = Registry()`, then `@tool()`."""

    def __call__(
        self,
        *,
        timeout: float | None = None,
        repeatable: bool = False,
        needs_approval: bool = False,
    ) -> Callable[[Function], Function]:
        """Register a tool. `timeout` is for each attempt, and defaults to APP_CALL_TIMEOUT.

        By default a tool is taken to have a side effect. Each call then runs at most once, and
        runs to its end even if the client leaves. A `repeatable` tool is cancelled with its
        request, and is run again after a transient failure or a restart.

        With `needs_approval`, a run waits for its owner's answer. Where nobody can be asked, as in
        a chat, the tool is never run.

        A plain `def` runs in a thread. Its timeout is reported on time, but the thread runs on
        unless it calls `anyio.from_thread.check_cancelled()`.
        """

        def register(fn: Function) -> Function:
            if fn.__name__ in self:
                raise ValueError(f"there is already a tool named {fn.__name__}")
            made = _from_function(fn, timeout, repeatable)
            self[fn.__name__] = replace(made, needs_approval=needs_approval)
            return fn

        return register


def _from_function(fn: Callable[..., Any], timeout: float | None, repeatable: bool) -> Tool:
    description = inspect.getdoc(fn)
    if not description or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"the tool {fn.__name__} must have a docstring, and return its result")
    hints = get_type_hints(fn, include_extras=True)
    injected, fields = [], dict[str, Any]()
    for name, parameter in inspect.signature(fn).parameters.items():
        if name not in hints:
            raise TypeError(f"the tool {fn.__name__} needs a type for {name}")
        kind = get_origin(hints[name]) or hints[name]
        if isinstance(kind, type) and issubclass(kind, Context):
            injected.append(name)
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (hints[name], default)
    model = create_model(fn.__name__, __config__=ConfigDict(extra="forbid"), **fields)

    def parse(arguments: str) -> dict[str, Any]:
        try:
            return dict(model.model_validate_json(arguments))
        except ValidationError as error:
            if error.error_count() > 100:
                raise ToolError("invalid arguments: they do not follow the schema") from None
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(f"invalid arguments: {'; '.join(faults)}") from None

    threads = None if inspect.iscoroutinefunction(fn) else BoundedThreads(_THREADS_FOR_EACH_TOOL)

    async def run(arguments: str, context: Context[Any]) -> object:
        call = partial(fn, **parse(arguments), **dict.fromkeys(injected, context))
        result = call() if threads is None else await threads.run(call)
        # A decorator may have hidden an async function inside a plain one.
        return await result if inspect.isawaitable(result) else result

    return Tool(
        name=fn.__name__,
        description=description,
        parameters=model.model_json_schema(),
        run=run,
        check=parse,
        timeout=timeout,
        repeatable=repeatable,
    )
