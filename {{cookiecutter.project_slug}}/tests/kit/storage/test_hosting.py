"""PostgreSQL as it is really hosted: behind PgBouncer, shared, locked down, and on several hosts."""

import pytest
import sqlalchemy as sa

from my_service.demo import model
from my_service.kit.storage.connecting import create_engine

from ..agent.refunds import say_ok
from ..support.service import free_port
from .api import connected, finished, start_run
from .postgres import bouncer


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_replicas_work_behind_pgbouncer_with_their_timeouts(serve, postgres, upstream, mode):
    upstream.scripts[model.PATH] = say_ok
    with bouncer(postgres.create_database(), mode) as url:
        replicas = [
            serve(database_url=url, ready=False) for _ in range(3 if mode != "session" else 1)
        ]
        for each in replicas:
            each.wait_until_ready()
        runs = [start_run(each) for each in replicas * 8]
        assert {finished(replicas[0], run)["text"] for run in runs} == {"ok"}
        engine = create_engine(url, 0.2, 10)
        with pytest.raises(sa.exc.OperationalError, match="statement timeout"), engine.begin() as c:
            c.execute(sa.text("SELECT pg_sleep(5)"))
        engine.dispose()
        for each in replicas:
            each.signal()
        assert {each.wait() for each in replicas} == {0}


def test_a_url_may_list_several_hosts(serve, postgres, upstream):
    upstream.scripts[model.PATH] = say_ok
    url = postgres.create_database().replace("@", f"@127.0.0.1:{free_port()},")
    service = serve(database_url=f"{url}?target_session_attrs=read-write")
    assert finished(service, start_run(service))["text"] == "ok"


@pytest.mark.parametrize(
    ("role", "statements", "words"),
    [
        ("test", "CREATE TABLE alembic_version AS SELECT 'a1' version_num", "another app's"),
        ("a", "CREATE ROLE a LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC", "schema public"),
        ("b", "CREATE ROLE b LOGIN; GRANT CREATE ON SCHEMA public TO b", "the schema `dbos`"),
    ],
    ids=["shared", "no tables", "no schema"],
)
def test_a_database_that_cannot_be_used_is_one_line(serve, postgres, role, statements, words):
    with connected(url := postgres.create_database()) as connection:
        connection.exec_driver_sql(statements)
    service = serve(database_url=url.replace("test@", f"{role}@"), ready=False)
    assert service.wait() == 2
    [line] = service.log.splitlines()
    assert words in line
