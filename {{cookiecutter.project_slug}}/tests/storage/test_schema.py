"""`version_1.db` was written by the first schema. Every later version must open it whole."""

import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command

from my_service.demo import model
from my_service.storage import migrations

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
