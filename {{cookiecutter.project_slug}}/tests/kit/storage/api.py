"""Helpers for the storage tests."""

from contextlib import contextmanager

import sqlalchemy as sa

from my_service.kit.storage.connecting import create_engine

from ..support.waiting import eventually


def body(text, conversation=None, **more):
    return {
        "messages": [{"role": "user", "content": text}],
        "conversation_id": conversation,
        **more,
    }


def new_conversation(service, **options):
    return service.post("/v1/conversations", **options).json()["id"]


def messages(service, conversation):
    return service.get(f"/v1/conversations/{conversation}").json()["messages"]


def start_run(service, text="Hi", conversation=None, **options):
    response = service.post("/v1/runs", json=body(text, conversation), **options)
    assert response.status_code == 202
    return f"/v1/runs/{response.json()['id']}"


def finished(service, run):
    def ending():
        state = service.get(run).json()
        return state["status"] in ("succeeded", "failed", "cancelled") and state

    return eventually(ending, 60)


@contextmanager
def connected(database_url):
    engine = create_engine(database_url, 10, 600)
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def scalar(database_url, query):
    with connected(database_url) as connection:
        return connection.scalar(sa.text(query))
