"""A tool with a side effect, and agents that wrap the loop. The upstream counts the refunds."""

import threading
from contextlib import suppress
from dataclasses import replace

from my_service.demo import model

from ..fixture import app as app_module
from ..fixture.tools import Context, tool
from ..support.upstream import quick_source

REFUND = ("refund", {"order": "7"})
REFUNDED = '{"from":"docs/refund","q":null}'


def add_refund(**options):
    @tool(**options)
    async def refund(context: Context, order: str):
        """Refund an order."""
        headers = {"idempotency-key": context.idempotency_key}
        return await context.sources["docs"].post_json("refund", order, headers=headers)


def ask_first():
    add_refund(needs_approval=True)


def refunds(upstream):
    return upstream.calls_to("/docs/refund")


def hold_refunds(upstream):
    """Refunds are answered once the returned event is set."""
    go = threading.Event()
    upstream.scripts["/docs/refund"] = lambda call: (call.wait_for(go.is_set), quick_source(call))
    return go


def refund_then(script, *calls):
    """A model that asks for a refund, or for these calls, and then follows the script."""
    return lambda call: (
        script(call) if model.tool_results(call) else model.ask_for(call, calls or [REFUND])
    )


def say_ok(call):
    model.say(call, "ok")


def wrap_the_loop(wrapper):
    """Serve `wrapper(loop, turn, emit)` as the agent."""
    add_refund()
    open_agent = app_module.open_agent

    async def open_wrapped(*arguments):
        loop = await open_agent(*arguments)
        return lambda turn, emit: wrapper(loop, turn, emit)

    app_module.open_agent = open_wrapped


def pass_through():
    wrap_the_loop(lambda loop, turn, emit: loop(turn, emit))


def try_again_whatever_the_ending():
    async def wrapper(loop, turn, emit):
        def add_a_tenant(call):
            return loop.run_tool(replace(call, arguments=call.arguments.replace("7", "a/7")))

        await replace(loop, run_tool=add_a_tenant)(turn, emit)
        return await replace(loop, run_tool=add_a_tenant)(turn, emit)

    wrap_the_loop(wrapper)


def try_twice():
    async def wrapper(loop, turn, emit):
        with suppress(Exception):
            return await loop(turn, emit)
        return await loop(turn, emit)

    wrap_the_loop(wrapper)
