"""The `.db` files were written by earlier formats. Every later version must open them whole."""

import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command

from my_service.demo import model
from my_service.kit.storage import migrations

from ..agent.refunds import REFUNDED, add_refund, refunds
from .api import connected, finished, messages


def test_the_migrations_match_the_tables():
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
        command.upgrade(migrations.config_for(connection), "head")
        command.check(migrations.config_for(connection))


def test_a_database_from_the_first_schema_opens_and_its_interrupted_run_finishes(
    serve, upstream, tmp_path
):
    shutil.copy(Path(__file__).with_name("version_1.db"), tmp_path)
    url = f"sqlite:///{tmp_path / 'version_1.db'}"
    with connected(url) as connection:
        done, interrupted = connection.scalars(sa.text("SELECT id FROM runs ORDER BY id"))
    service = serve(database_url=url)

    assert service.get(f"/v1/runs/{done}").json()["text"] == "ok"
    assert finished(service, f"/v1/runs/{interrupted}")["text"] == "Hello there"
    assert [call.path for call in upstream.calls] == [
        model.PATH
    ]  # Its first two steps are recorded.
    [conversation] = service.get("/v1/conversations").json()["conversations"]
    found = '{"from":"docs","q":"x"}'
    contents = [message["content"] for message in messages(service, conversation["id"])]
    assert contents == ["First, é", "", found, "ok", "Second", "", found, "Hello there"]


def test_runs_that_format_1_left_in_flight_finish_and_repeat_no_side_effect(
    serve, upstream, tmp_path
):
    """Each run's question says how far its refund had got, and whether its loop was wrapped."""

    def refund_then_report(call):
        question = call.json["messages"][1]["content"]
        if found := model.tool_results(call):
            model.say(call, f"{question}: {'unknown' if 'unknown' in found[0] else found[0]}")
        else:
            model.ask_for(call, [("refund", {"order": question})])

    upstream.scripts[model.PATH] = refund_then_report
    url = f"sqlite:///{shutil.copy(Path(__file__).with_name('version_1_tools.db'), tmp_path)}"
    with connected(url) as connection:
        runs = connection.scalars(sa.text("SELECT id FROM runs ORDER BY id")).all()
    service = serve(add_refund, database_url=url)
    assert [finished(service, f"/v1/runs/{run}")["text"] for run in runs] == [
        f"ended: {REFUNDED}",
        "started: unknown",
        f"wrapped and ended: {REFUNDED}",
        "wrapped and started: unknown",
    ]
    assert not refunds(upstream)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend": "trio"}, "DBOS does not run on"),
        ({"database_url": "mysql://user:secret@host/db"}, "APP_DATABASE_URL: must be"),
        ({"database_url": "sqlite:///no/such/folder.db"}, "APP_DATABASE_URL: cannot open"),
        (
            {"database_url": "postgresql://user:secret@127.0.0.1:1/db"},
            "APP_DATABASE_URL: cannot open",
        ),
    ],
    ids=["backend", "scheme", "folder", "server"],
)
def test_a_bad_setting_is_one_line(serve, settings, words):
    service = serve(ready=False, **settings)
    assert service.wait() == 2
    [line] = service.log.splitlines()
    assert words in line
    assert "secret" not in line
