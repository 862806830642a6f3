"""The tutorial and the recipes run as written, and what the docs point to exists."""

import os
import re
import shutil
from urllib.parse import unquote

from .support import ROOT, SERVICE, follow, follow_recipes, generate, run, tool

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
CALLS_A_LIVE_UPSTREAM = """
import socket
import pytest
from fastapi.testclient import TestClient
from acme_agent.app import app

def test_the_app_swallows_the_error(environment, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as live:
        monkeypatch.setenv("APP_SOURCES", '{"a": "http://127.0.0.1:%d"}' % live.getsockname()[1])
        with TestClient(app) as client:
            assert client.get("/v1/search?q=x&partial=true").status_code == 200
        live.setblocking(False)
        with pytest.raises(BlockingIOError):
            live.accept()
"""


def drill(project, *names):
    for name in names:
        shutil.copy(ROOT / f"tests/recipes/{name}_drills.py", project / f"tests/test_{name}.py")
    files = [f"tests/test_{name}.py" for name in names]
    return tool("uv", "run", "--all-extras", "pytest", *files, cwd=project).stdout


def test_the_tutorial(tmp_path):
    project = generate(tmp_path / "out")
    follow((ROOT / "docs/tutorial.md").read_text(), project)
    run("make", "lint", "test-mine", cwd=project)
    written = ["tests/test_mine.py", "tests/test_drills.py"]
    assert "6 passed" in run(project / ".venv/bin/pytest", *written, cwd=project).stdout


def test_the_recipes_for_resources(tmp_path):
    project = generate(tmp_path / "out", kind="web")
    follow_recipes(project, "upstream", "database-pool", "audit")
    run("make", "format", "lint", cwd=project)
    postgres = (SERVICE / "tests/kit/storage/postgres.py").read_text()
    (project / "tests/postgres.py").write_text(postgres.replace("..support", ".kit.support"))
    output = drill(project, "resource")
    assert "4 passed" in output or ("4 skipped" in output and not os.environ.get("CI"))


def test_the_recipes_for_clients(tmp_path):
    project = generate(tmp_path / "out", kind="web")
    follow_recipes(project, "oauth2", "mutual-tls", "sdk")
    run("make", "format", "lint", cwd=project)
    assert "6 passed" in drill(project, "client")

    (project / "tests/test_live.py").write_text(CALLS_A_LIVE_UPSTREAM)
    output = run(
        project / ".venv/bin/pytest", "tests/test_live.py", cwd=project, check=False
    ).stdout
    assert "1 passed, 1 error" in output
    assert "was stopped. Mock it with respx" in output

    (project / "tests/test_live.py").unlink()
    follow_recipes(project, "jwt")
    run("make", "format", "lint", cwd=project)
    assert "2 passed" in drill(project, "jwt")


def test_an_upstream_or_a_pool_takes_under_ten_lines():
    for name in ("upstream", "database-pool"):
        text = (ROOT / f"docs/recipes/{name}.md").read_text()
        diffs = re.findall(r"(?s)In `(?:settings|service).py`:\s+```diff(.*?)```", text)
        assert len(diffs) == 2
        assert len(re.findall(r"(?m)^\+", "".join(diffs))) < 10


def test_other_frameworks_behind_the_same_routes(tmp_path):
    project = generate(tmp_path / "out")
    follow_recipes(project, "ai-sdk", "ag-ui", "sub-agent")
    run("make", "format", "lint", cwd=project)
    assert "2 passed" in drill(project, "front_end", "sub_agent")
    for framework in ("pydantic-ai", "langgraph"):
        follow_recipes(project, framework)
        run("make", "format", cwd=project)
        tool("uv", "run", "--all-extras", "mypy", cwd=project)
        assert "5 passed" in drill(project, "loop")


def test_links_and_named_drills_exist():
    tests = "".join(path.read_text("utf-8") for path in SERVICE.glob("tests/**/*.py"))
    for page in PAGES:
        text = page.read_text("utf-8")
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / unquote(link)).exists(), (page, link)
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}" in tests, (page, name)


def test_every_setting_is_documented():
    names = set(re.findall(r"\b(APP_\w+)=", (SERVICE / ".env.example").read_text()))
    assert names <= set(re.findall(r"APP_\w+", (ROOT / "docs/settings.md").read_text()))
