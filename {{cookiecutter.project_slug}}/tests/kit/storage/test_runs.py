import re
from concurrent.futures import ThreadPoolExecutor

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.storage import engine

from ..agent.chat import one_token_then, search, text_of, tools_then_report
from ..support.events import ending
from ..support.upstream import assert_released, wait_for_calls
from ..support.waiting import eventually
from .api import body, finished, messages, new_conversation, scalar, start_run


def count_in_dbos(database_url, table):
    schema = "main" if "sqlite" in database_url else "dbos"
    return scalar(database_url, f"SELECT count(*) FROM {schema}.{table}")


def test_a_run_answers_and_its_events_resume(start, upstream, database_url):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"))
    service = start()
    conversation = new_conversation(service)
    run = start_run(service, "Hi", conversation, headers={"x-request-id": "origin"})
    whole = service.get(f"{run}/events")
    assert (text_of(whole), ending(whole)) == ("ok", "done")
    assert re.findall("id: (.*)", whole.text) == ["1", "2", "3", "4"]
    for seen, expected in (("2", ["token", "done"]), ("3", ["done"]), ("4", [])):
        rest = service.get(f"{run}/events", headers={"last-event-id": seen})
        assert re.findall("event: (.*)", rest.text) == expected
        assert rest.status_code == (200 if expected else 204)

    state = service.get(run).json()
    assert (state["status"], state["text"], state["usage"]["total_tokens"]) == (
        "succeeded",
        "ok",
        30,
    )
    assert len(messages(service, conversation)) == 4
    assert upstream.calls[-1].headers["x-request-id"] == "origin"
    assert scalar(database_url, "SELECT count(*) FROM agent_steps") == 0
    eventually(lambda: count_in_dbos(database_url, "workflow_status") == 0)


def test_an_idempotency_key_gives_one_run(start, upstream):
    replicas, key = [start(), start()], {"idempotency-key": "once"}
    with ThreadPoolExecutor() as pool:
        [run] = set(pool.map(lambda service: start_run(service, headers=key), replicas * 3))
    assert finished(replicas[0], run)["status"] == "succeeded"
    assert start_run(replicas[0], headers=key) == run
    assert len(upstream.calls) == 1
    assert (
        ending(replicas[0].post("/v1/runs", json=body("other"), headers=key)) == "invalid_request"
    )


def break_the_queue():
    enqueue = engine.Engine.enqueue
    engine.Engine.enqueue = lambda *arguments: (enqueue(*arguments), 1 / 0)


def test_the_message_the_run_and_the_queue_share_one_transaction(start, database_url):
    service = start(break_the_queue)
    service.expect_traceback = True
    conversation = new_conversation(service)
    assert ending(service.post("/v1/runs", json=body("Hi", conversation))) == "internal"
    assert messages(service, conversation) == []
    assert scalar(database_url, "SELECT count(*) FROM runs") == 0
    assert count_in_dbos(database_url, "workflow_status") == 0


def test_a_cancelled_run_gives_up_its_place_in_the_queue(start, upstream, database_url):
    upstream.scripts[model.PATH] = Call.hang
    service = start(run_concurrency=1)
    start_run(service)
    wait_for_calls(upstream, 1)
    service.delete(start_run(service))
    eventually(lambda: count_in_dbos(database_url, "workflow_status") == 1)


def test_cancelling_on_any_replica_releases_the_call(start, upstream):
    upstream.scripts[model.PATH] = one_token_then(Call.hang)
    replicas = [start(), start()]
    conversation = new_conversation(replicas[0])
    for service in replicas:
        run = start_run(replicas[0], "Hi", conversation)
        eventually(lambda service=service, run=run: service.get(run).json()["text"] == "one")
        assert service.delete(run).json()["status"] == "cancelled"
        assert_released(upstream.calls)
        assert ending(service.get(f"{run}/events")) == "cancelled"

    run = start_run(service, "Hi", conversation)
    wait_for_calls(upstream, 3)
    service.delete(f"/v1/conversations/{conversation}")
    assert_released(upstream.calls)
    assert ending(service.get(run)) == "not_found"


def test_a_run_has_its_own_budget_and_the_backlog_is_bounded(start, upstream):
    upstream.scripts[model.PATH] = Call.hang
    service = start(request_budget=1, run_budget=1.5, max_runs=2, run_concurrency=1)
    runs = [start_run(service), start_run(service)]
    assert ending(service.post("/v1/runs", json=body("Hi"))) == "overloaded"
    wait_for_calls(upstream, 1)
    assert service.get(runs[1]).json()["status"] == "queued"
    service.delete(runs[1])
    state = finished(service, runs[0])
    assert (state["status"], state["error"]["detail"]) == (
        "failed",
        "the run used up its budget of 1.5 s",
    )
    assert_released(upstream.calls)
    upstream.scripts[model.PATH] = lambda call: call.reply({}, 400)
    assert finished(service, start_run(service))["error"]["code"] == "upstream_error"
    assert len(upstream.calls) == 2


def test_deleting_a_conversation_while_its_run_is_cancelled_does_not_deadlock(start, upstream):
    upstream.scripts[model.PATH] = Call.hang
    service = start()
    with ThreadPoolExecutor() as pool:
        for _ in range(20):
            conversation = new_conversation(service)
            paths = [start_run(service, "Hi", conversation), f"/v1/conversations/{conversation}"]
            cancelled, deleted = pool.map(service.delete, paths)
            assert (cancelled.status_code in (200, 404), deleted.status_code) == (True, 204)
