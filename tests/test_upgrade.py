"""A project from the last release takes `cruft update` and the changelog's steps."""

import json
import re
import sqlite3
from contextlib import closing

import httpx
import pytest

from .support import (
    CHAT,
    ROOT,
    commit,
    contents,
    copy_template,
    eventually,
    follow,
    generate,
    run,
    running,
    tool,
)

RELEASED = "815df72"
ORDERS = """
Append to `src/acme_agent/storage/tables.py`:
```python
orders = sa.Table("orders", metadata, sa.Column("conversation", sa.ForeignKey("conversations.id")))
```
"""


def test_it_passes_its_tests_and_opens_its_data(tmp_path):
    tutorial = run("git", "show", f"{RELEASED}:docs/tutorial.md", cwd=ROOT, check=False)
    if tutorial.returncode:
        pytest.skip("this copy has no git history")
    template, project, data = tmp_path / "template", tmp_path / "acme-agent", tmp_path / "data"
    run("git", "clone", "-q", ROOT, template)
    run("git", "checkout", "-qB", "upgrade", RELEASED, cwd=template)
    answers = json.dumps({"project_name": "Acme Agent", "kind": "durable-agent"})
    tool("cruft", "create", template, "-y", "--extra-context", answers, cwd=tmp_path)
    commit(project)
    follow(tutorial.stdout + ORDERS, project)
    run("make", "migration", "MESSAGE=orders", cwd=project)
    commit(project)

    data.mkdir()
    demo = [project / ".venv/bin/acme-agent", "demo"]
    with running(*demo, cwd=data) as (_, url):
        conversation = httpx.post(f"{url}/v1/conversations", timeout=30).json()["id"]
        httpx.post(f"{url}/v1/chat", json=CHAT | {"conversation_id": conversation}, timeout=30)
        stored = httpx.get(f"{url}/v1/conversations/{conversation}").json()
        in_flight = httpx.post(f"{url}/v1/runs", json=CHAT).json()["id"]
        eventually(lambda: httpx.get(f"{url}/v1/runs/{in_flight}").json()["text"])
    with closing(sqlite3.connect(data / "demo.db")) as database, database:
        database.execute("INSERT INTO orders VALUES (?)", [conversation])

    copy_template(template)
    tool("cruft", "update", "-y", cwd=project)
    conflicts = run("git", "diff", "--name-only", "--diff-filter=U", cwd=project).stdout.split()
    assert conflicts == ["src/acme_agent/agent/tools.py", "src/acme_agent/storage/tables.py"]
    changelog = (ROOT / "CHANGELOG.md").read_text()
    take_the_templates_side, fix_imports = re.findall(r"(?s)```sh\n(.*?)```", changelog)
    run("sh", "-c", take_the_templates_side, cwd=project)
    [own_tool] = re.findall(r"(?s)Append to `\S+tools.py`:.*?\n```\n", tutorial.stdout)
    follow(own_tool + ORDERS, project)
    tables = project / conflicts[1]
    tables.write_text(tables.read_text().replace("from ..", "import sqlalchemy as sa\nfrom .."))
    run("sh", "-c", fix_imports, cwd=project)

    run("make", "format", "lint", "test-mine", cwd=project)
    run(project / ".venv/bin/pytest", "-k", "test_tables or migrations_match", cwd=project)
    # The rest of its tests are the kit's, which a new project runs on the same bytes.
    fresh = generate(tmp_path / "fresh", kind="durable-agent")
    for folder in ("src/acme_agent/kit", "tests/kit"):
        assert contents(project / folder) == contents(fresh / folder)

    with running(*demo, cwd=data, env={"APP_REPLICA_TIMEOUT": "0.5"}) as (_, url):
        assert httpx.get(f"{url}/v1/conversations/{conversation}").json() == stored
        assert len(stored["messages"]) == 6
        eventually(lambda: httpx.get(f"{url}/v1/runs/{in_flight}").json()["status"] == "succeeded")
        assert len(httpx.get(f"{url}/v1/compare?first=a&second=b").json()) == 2
    with closing(sqlite3.connect(data / "demo.db")) as database:
        assert database.execute("SELECT * FROM orders").fetchall() == [(conversation,)]
