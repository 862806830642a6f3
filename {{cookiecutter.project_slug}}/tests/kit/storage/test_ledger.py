"""The ledger drill through stored turns and runs. `make soak` runs a long one."""

import json
import time

import httpx
import pytest
import sqlalchemy as sa

from my_service.demo import model

from ..agent.charges import add_charge, question, unreliable_model
from ..support.ledger import OPERATIONS, Ledger
from ..support.waiting import eventually
from .api import connected, scalar

CHARGED = '{"from":"docs/charge","q":null}'
# A busy test machine must not look like a database outage.
PATIENT = {"drain_timeout": 20, "database_timeout": 20}


def stored_results(database_url):
    """Each operation's number, and what its conversation holds as the result of its charge."""
    with connected(database_url) as connection:
        query = sa.text("SELECT asked, replies FROM turns WHERE replies IS NOT NULL")
        turns = [map(json.loads, row) for row in connection.execute(query)]
    return {int(asked[0]["content"]): replies[1]["content"] for asked, replies in turns}


def new_conversation(ledger):
    return ledger.http.post(f"{ledger.url}/v1/conversations").json()["id"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_every_charge_of_a_stored_turn_is_in_its_conversation(start, upstream, database_url):
    upstream.scripts[model.PATH] = unreliable_model()
    ledger = Ledger(upstream, lambda: start(add_charge, **PATIENT))

    def operate(number, generator):
        body = question(number, conversation_id=new_conversation(ledger))
        ledger.post("/v1/chat", body, number, generator)

    ledger.run(operate)
    ledger.stop()
    results = stored_results(database_url)
    ledger.assert_balanced(number for number in results if results[number] == CHARGED)


def test_no_run_charges_twice_through_deploys_and_crashes(start, upstream, database_url):
    upstream.scripts[model.PATH] = unreliable_model()
    settings = {"replica_timeout": 1, "max_runs": OPERATIONS, **PATIENT}
    ledger, runs = Ledger(upstream, lambda: start(add_charge, **settings)), {}

    def until_it_works(request):
        for _ in range(600):
            try:
                return request()
            except httpx.TransportError:
                time.sleep(0.1)
        raise AssertionError("no replica answers")

    def operate(number, generator):
        body = question(number, conversation_id=until_it_works(lambda: new_conversation(ledger)))
        key = {"idempotency-key": str(number)}
        if generator.random() < 0.3:  # A first try that may be cut, with the same key.
            until_it_works(lambda: ledger.post("/v1/runs", body, None, generator, **key))
        accept = lambda: ledger.http.post(f"{ledger.url}/v1/runs", json=body, headers=key)  # noqa: E731
        runs[number] = until_it_works(accept).json()["id"]

    ledger.run(operate, crashes=True)
    unfinished = "SELECT count(*) FROM runs WHERE status IN ('queued', 'running')"
    eventually(lambda: time.sleep(0.2) or scalar(database_url, unfinished) == 0, OPERATIONS / 10)
    assert scalar(database_url, "SELECT count(*) FROM runs") == len(runs) > OPERATIONS * 0.9

    states = {n: ledger.replicas[-1].get(f"/v1/runs/{run}").json() for n, run in runs.items()}
    effects = {n: state["effects"][0]["outcome"] for n, state in states.items() if state["effects"]}
    ledger.confirmed = {number for number, outcome in effects.items() if outcome == "done"}
    ledger.assert_balanced(effects.keys() & stored_results(database_url).keys())
