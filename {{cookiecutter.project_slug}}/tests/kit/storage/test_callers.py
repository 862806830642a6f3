"""Data belongs to a caller's name, and tools know who is asking."""

import shutil
import time
from pathlib import Path

from my_service.demo import model

from ..agent.chat import results, tools_then_report
from ..agent.refunds import add_refund, refunds, say_ok
from ..agent.test_errands import add_whoami
from ..fixture import app as app_module
from ..support.events import read_events
from ..support.waiting import eventually
from .api import body, connected, new_conversation, start_run


def bearer(key, **more):
    return {"headers": {"authorization": f"Bearer {key}", **more}}


def listed(service, kind, key, query=""):
    return service.get(f"/v1/{kind}{query}", **bearer(key)).json()[kind]


def wait_for_the_end(service, run, key):
    eventually(lambda: service.get(run, **bearer(key)).json()["status"] == "succeeded", 30)


def test_a_keys_data_follows_it_to_a_name_and_outlives_it(start, upstream):
    upstream.scripts[model.PATH] = tools_then_report(("whoami", {}))
    service = start(add_whoami, api_keys="one,two,other,five")
    for key in ("one", "two", "other"):
        conversation = new_conversation(service, **bearer(key))
        run = start_run(service, "Hi", conversation, **bearer(key, **{"idempotency-key": "same"}))
        wait_for_the_end(service, run, key)
    named = start(add_whoami, callers={"shop": ["one", "two", "three"], "late": ["five"]})
    retried = bearer("five", **{"idempotency-key": "same"})
    assert start_run(service, **retried) == start_run(named, **retried)

    service = start(add_whoami, callers={"shop": ["three"], "bank": ["four"]}, api_keys="other")
    for kind in ("conversations", "runs"):
        assert [len(listed(service, kind, key)) for key in ("three", "four", "other")] == [2, 0, 1]
    assert service.get("/v1/runs", **bearer("one")).status_code == 401
    assert service.get(run, **bearer("three")).status_code == 404

    wait_for_the_end(named, start_run(named, **retried), "five")
    run = start_run(service, **bearer("three"))
    events = list(read_events(service.get(f"{run}/events", **bearer("three"))))
    assert events[1] == ("progress", {"id": "c0", "text": "looking"})
    assert results(upstream) == ["shop"]
    first = service.get("/v1/runs?limit=2&status=succeeded", **bearer("three")).json()
    rest = listed(service, "runs", "three", f"?cursor={first['next']}")
    assert [*first["runs"], *rest] == listed(service, "runs", "three")
    assert (first["runs"][0]["id"], len(rest)) == (run.rpartition("/")[2], 1)
    assert listed(service, "runs", "three", "?status=waiting") == []
    assert (
        listed(service, "runs", "three", f"?conversation_id={rest[0]['conversation_id']}") == rest
    )


def callers_of_any_shape():
    async def identify(connection):
        return "user\0" + "x" * 100 + connection.headers["authorization"]

    add_whoami()
    app_module.identify = identify


def test_a_caller_may_be_any_text(start, upstream):
    upstream.scripts[model.PATH] = tools_then_report(("whoami", {}))
    service = start(callers_of_any_shape, auth="custom")
    conversation = new_conversation(service, **bearer("a"))
    wait_for_the_end(service, start_run(service, "Hi", conversation, **bearer("a")), "a")
    assert results(upstream) == ["user\0" + "x" * 100 + "Bearer a"]
    statuses = [service.post("/v1/chat", json=body("Hi", conversation), **bearer(k)) for k in "ab"]
    assert [each.status_code for each in statuses] == [200, 404]


def test_format_2_opens_under_a_name_and_repeats_no_side_effect(serve, upstream, tmp_path):
    """It has a run that was stopped after its refund, and a keyed chat that made one too."""
    upstream.scripts[model.PATH] = say_ok
    url = f"sqlite:///{shutil.copy(Path(__file__).with_name('version_2.db'), tmp_path)}"
    with connected(url) as connection:  # A chat's key lasts for a day, and the file is older.
        connection.exec_driver_sql(f"UPDATE agent_steps SET created = {time.time_ns() // 1000}")
    service = serve(add_refund, database_url=url, callers={"shop": ["old", "new"]})
    [run] = listed(service, "runs", "new")
    wait_for_the_end(service, f"/v1/runs/{run['id']}", "new")
    stored = service.get(f"/v1/conversations/{run['conversation_id']}", **bearer("new")).json()
    assert [each["role"] for each in stored["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    again = start_run(
        service, "Refund", stored["id"], **bearer("new", **{"idempotency-key": "run"})
    )
    assert again.endswith(run["id"])
    service.post("/v1/chat", json=body("Again"), **bearer("new", **{"idempotency-key": "chat"}))
    assert (len(upstream.calls_to(model.PATH)), refunds(upstream)) == (1, [])
