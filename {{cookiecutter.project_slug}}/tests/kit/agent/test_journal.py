import pytest

from my_service.kit.agent.contract import Step, ToolCall, ToolResult, Turn, Usage
from my_service.kit.agent.journal import Journal, RepeatRefused
from my_service.kit.agent.shelf import MemoryShelf

pytestmark = pytest.mark.anyio


class Job:
    def __init__(self):
        self.shelf, self.refunds = MemoryShelf(), []

    async def journal(self):
        return Journal("job", *await self.shelf.open("job", None))

    async def loop(self, journal, question, orders, reach=slice(None)):
        """The model plans these refunds, and the attempt gets as far as running some of them."""

        async def ask(turn, emit):
            return Step("", [ToolCall(each, "refund", each) for each in orders], "stop", Usage())

        messages = [{"role": "user", "content": question}]
        with journal.loop(messages):
            step, _ = await journal.step(ask, Turn(messages), None)
            for call in step.tool_calls[reach]:

                async def refund(key, order=call.arguments):
                    self.refunds.append(order)
                    return ToolResult("done", "")

                await journal.run_once(call, refund, timeout=1)


async def test_a_reworded_call_stays_refused_when_its_step_is_replayed():
    job = Job()
    await job.loop(await job.journal(), "first", ["7"])
    for _ in range(2):
        with pytest.raises(RepeatRefused):
            await job.loop(await job.journal(), "second", ["#7"])
    assert job.refunds == ["7"]


async def test_a_step_that_was_half_done_is_completed():
    job = Job()
    await job.loop(await job.journal(), "q", ["7", "8"], reach=slice(1, None))
    await job.loop(await job.journal(), "q", ["7", "8"])
    assert job.refunds == ["8", "7"]


async def test_a_second_loop_may_add_effects_only_if_it_has_another_question():
    job, journal = Job(), Journal()
    await job.loop(journal, "first", ["7"])
    await job.loop(journal, "second", ["7", "8"])
    with pytest.raises(RepeatRefused):
        await job.loop(journal, "second", ["#8"])
    assert job.refunds == ["7", "8"]


async def plans(journal, *loops):
    """Each loop is a toolbox's name, a prompt, and the tool that its model would call."""
    given = []
    for toolbox, prompt, tool in loops:

        async def ask(turn, emit, tool=tool):
            return Step("", [ToolCall("c", tool, "{}")] if tool else [], "stop", Usage())

        turn = Turn([{"role": "system", "content": prompt}, {"role": "user", "content": "q"}])
        step, replayed = await journal.step(ask, turn, None, toolbox)
        given.append(("".join(call.name for call in step.tool_calls), replayed))
    return given


@pytest.mark.parametrize("guards_toolbox", ["", "its own"])
async def test_a_step_goes_only_to_the_loop_that_made_it_whatever_the_prompts(guards_toolbox):
    job = Job()
    for time in range(3):
        loops = (guards_toolbox, f"Guard at {time}", ""), ("", f"Help at {time}", "refund")
        assert await plans(await job.journal(), *loops) == [("", False), ("refund", time > 0)]


async def test_a_second_loop_does_not_inherit_the_firsts_step():
    job, first, second = Job(), ("", "First", "refund"), ("", "Second", "search")
    await plans(await job.journal(), first)
    assert await plans(await job.journal(), first, second) == [("refund", True), ("search", False)]


@pytest.mark.parametrize("says_whose", [True, False], ids=["format 4", "format 3"])
async def test_a_guard_that_a_deploy_adds_does_not_take_the_main_loops_step(says_whose):
    job = Job()
    await plans(await job.journal(), ("", "Help", "refund"))
    if not says_whose:
        [record] = (await job.shelf.open("job", None))[0].values()
        del record["loop"]
    loops = ("its own", "Guard", ""), ("", "Help more", "other"), ("", "Check", "search")
    expected = [("", False), ("refund", True), ("search", False)]
    assert await plans(await job.journal(), *loops) == expected
