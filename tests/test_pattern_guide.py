"""Every example runs, with only the files that its page lists, and prints what the page says."""

import re
import shutil
import socket
import sys

import httpx
import pytest
from websockets.sync.client import connect

from .support import ROOT, SERVICE, blocks, eventually, install, logged, run, running, tool

SOURCE = SERVICE / "src/my_service/kit"
PAGES = [page for page in (ROOT / "docs/patterns").glob("*.md") if "## The fix" in page.read_text()]


@pytest.fixture(scope="module")
def only_anyio(tmp_path_factory):
    return install(tmp_path_factory.mktemp("anyio") / "venv", "anyio") / "python"


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_a_pages_examples(page, only_anyio, tmp_path):
    (tmp_path / "app/concurrency").mkdir(parents=True)
    for name in re.findall(
        r"`(concurrency/\w+\.py)`", page.read_text().partition("## Files to")[2]
    ):
        shutil.copy(SOURCE / name, tmp_path / "app" / name)
    examples = list(zip(blocks(page, "python"), blocks(page, "text"), strict=True))
    assert len(examples) == 2
    for code, output in examples:
        (tmp_path / "example.py").write_text(code)
        assert run(only_anyio, "example.py", cwd=tmp_path).stdout == output
    if "anyio.run(" in code:  # The fix is the same on trio.
        (tmp_path / "example.py").write_text(
            re.sub(r"(anyio.run\(.*)\)", r"\1, backend='trio')", code)
        )
        assert run(sys.executable, "example.py", cwd=tmp_path).stdout == output


def test_the_patterns_work_in_an_ordinary_app_on_uvicorn(tmp_path):
    def copy_files_in(text):
        for name in re.findall(r"`(\w+/|[\w/]+\.py)`", text):
            (tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if name.endswith("/") else shutil.copy
            if name != "kit/":
                copy(SOURCE / name, tmp_path / "app" / name)

    page = (ROOT / "docs/patterns/existing-app.md").read_text()
    [diff], [more] = (blocks("patterns/existing-app.md", each) for each in ("diff", "python"))
    assert len(re.findall(r"(?m)^[+-]", diff)) < 10
    programs = install(tmp_path / "venv", "fastapi", "uvicorn")
    copy_files_in(page.partition("## The change")[0])
    (tmp_path / "app/main.py").write_text(main := re.sub(r"(?m)^[ +]", "", diff))
    count = "import sys, app.main; print(sum(name.startswith('app.') for name in sys.modules))"
    used = int(run(programs / "python", "-c", count, cwd=tmp_path).stdout) - 2  # Two are folders.
    assert used == len(list(tmp_path.glob("app/**/*.py"))) == 17 + 1

    copy_files_in(page.partition("## Streams and")[2] + "`concurrency/finishing.py`")
    tool("uv", "pip", "install", "-q", "--python", programs.parent, "httpx", "httptools", "wsproto")
    [session] = blocks("patterns/websockets.md", "py")
    (tmp_path / "app/main.py").write_text(main + more + session)
    server = [programs / "uvicorn", "app.main:app", "--port=0"]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"USERS_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with running(*server, cwd=tmp_path, env=env) as (process, url):
            assert httpx.get(f"{url}/missing").status_code == 404
            with pytest.raises(httpx.ReadTimeout):
                httpx.get(f"{url}/slow", timeout=0.3)
            eventually(lambda: "stopped" in logged(tmp_path), timeout=0.5)
            assert httpx.get(f"{url}/slow").json()["code"] == "budget_exceeded"
            feed = httpx.get(f"{url}/feed").text
            assert re.findall("event: (.*)", feed) == ["status", "error"]
            assert "call_timeout" in feed
            with connect(f"{url.replace('http', 'ws')}/orders", proxy=None) as session:
                assert session.recv() == '{"open":true}'
                session.send("tea")
                session.recv()
            eventually(lambda: "placed tea" in logged(tmp_path), timeout=5)
            process.terminate()
            process.wait(10)
    assert "Traceback" not in logged(tmp_path)
