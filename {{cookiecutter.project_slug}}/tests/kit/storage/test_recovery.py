import os
import random
import signal
import time

import psutil
import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.storage.runner import Runner

from ..agent.chat import one_token_then, search
from ..fixture.tools import Context, tool
from ..support.events import read_events
from ..support.service import raw_request
from ..support.upstream import in_turn, quick_source, wait_for_calls
from ..support.waiting import eventually, takes
from .api import body, finished, messages, new_conversation, start_run


def add_tool():
    @tool(repeatable=True)
    async def pay(context: Context):
        """Pay."""
        headers = {"idempotency-key": context.idempotency_key}
        return await context.sources["docs"].post_json("pay", {}, headers=headers)


def test_finished_steps_are_not_repeated_and_a_repeatable_one_keeps_its_key(start, upstream):
    upstream.scripts["/docs/pay"] = in_turn(Call.hang, quick_source)
    upstream.scripts[model.PATH] = in_turn(
        lambda call: model.ask_for(call, [("pay", {}), search("news")]),
        one_token_then(Call.hang),
        lambda call: model.say(call, "the answer"),
    )
    service = start(add_tool, replica_timeout=1)
    run = start_run(service)
    with service.stream("GET", f"{run}/events") as response:
        next(name for name, _ in read_events(response) if name == "tool_result")
    service.kill()

    service = start(add_tool, replica_timeout=1)
    eventually(lambda: service.get(run).json()["text"] == "one")
    with takes(0):
        service.signal()
        assert service.wait() == 0

    service = start(add_tool, replica_timeout=600)  # A clean exit hands over without a timeout.
    assert finished(service, run)["text"] == "the answer"
    assert (len(upstream.calls_to(model.PATH)), len(upstream.calls_to("/news"))) == (3, 1)
    first, second = (call.headers["idempotency-key"] for call in upstream.calls_to("/docs/pay"))
    assert first == second != ""
    names = " ".join(name for name, _ in read_events(service.get(f"{run}/events")))
    assert names.count("restart") == 2
    assert "token restart tool_call tool_call tool_result tool_result token" in names


def echo_slowly(call):
    if model.tool_results(call):
        model.say(call, f"about {call.json['messages'][1]['content']} and so on", pause=0.03)
    else:
        model.ask_for(call, [search("docs"), search("news")])


def test_kill_9_at_twenty_random_moments_loses_no_accepted_run(start, upstream):
    upstream.scripts[model.PATH] = echo_slowly
    generator, accepted = random.Random(1), {}
    for number in range(20):
        service = start(replica_timeout=0.4)
        conversation = new_conversation(service)
        accepted[start_run(service, f"n{number}", conversation)] = number, conversation
        time.sleep(generator.uniform(0, 0.9))
        service.kill()
    service = start(replica_timeout=0.4)
    for run, (number, conversation) in accepted.items():
        state = finished(service, run)
        assert (state["status"], state["text"]) == ("succeeded", f"about n{number} and so on")
        history = [message["role"] for message in messages(service, conversation)]
        assert history == ["user", "assistant", "tool", "tool", "assistant"]
    assert any("restart" in service.get(f"{run}/events").text for run in accepted)


def test_replicas_share_the_queue_and_finish_the_runs_of_one_that_never_returns(start, upstream):
    upstream.scripts[model.PATH] = Call.hang
    doomed, survivor = (start(run_concurrency=2, replica_timeout=2) for _ in range(2))
    runs = [start_run(doomed) for _ in range(4)]
    wait_for_calls(upstream, 4)
    assert survivor.metric("app_pool_in_use", upstream="model") == 2
    for run in runs:
        assert survivor.get(run).json()["status"] == "running"

    upstream.scripts[model.PATH] = lambda call: model.say(call, "done")
    doomed.kill()
    lost = eventually(
        lambda: (cut := [c for c in upstream.calls if c.hung_up.is_set()])[1:] and cut
    )
    for call in set(upstream.calls) - set(lost):
        model.say(call, "done")
    assert [finished(survivor, run)["text"] for run in runs] == ["done"] * 4
    assert len(upstream.calls) == 6


def freeze_before_the_first_run():
    execute = Runner.execute

    async def freeze_once(self, identifier):
        Runner.execute = execute
        os.kill(os.getpid(), signal.SIGSTOP)
        await execute(self, identifier)

    Runner.execute = freeze_once


# On SQLite, a process that is frozen inside a transaction holds the whole file.
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_a_replica_that_wakes_from_a_freeze_cannot_strand_a_run(start, upstream):
    upstream.scripts[model.PATH] = in_turn(Call.hang, lambda call: model.say(call, "done", 0.5))
    sleeper = start(freeze_before_the_first_run, replica_timeout=1)
    with sleeper.connect(raw_request("/v1/runs", body("Hi"), idempotency_key="k")):
        eventually(lambda: sleeper.process.status() == psutil.STATUS_STOPPED)
    other = start(replica_timeout=1)
    run = start_run(other, headers={"idempotency-key": "k"})
    wait_for_calls(upstream, 1)
    sleeper.signal(signal.SIGCONT)
    assert finished(other, run)["text"] == "done"
