"""Each kind is installed in a clean environment, and passes its own linters and tests."""

import glob
import os
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from .support import CHAT, KINDS, generate, run, running


def newest_python():
    for minor in (14, 13, 12):
        pyenv = glob.glob(os.path.expanduser(f"~/.pyenv/versions/3.{minor}.*/bin/python"))
        for path in filter(None, [shutil.which(f"python3.{minor}"), *pyenv]):
            if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                return path
    return sys.executable


# hypercorn shuts down differently before and after 3.12, so both sides get every drill.
def environment_for(kind):
    if kind == "agent":
        return {"UV_PYTHON": "3.11", "UV_RESOLUTION": "lowest-direct"}  # The declared floors.
    return {"UV_PYTHON": newest_python()}


@pytest.mark.xdist_group("drills")  # One at a time: each runs several workers of its own.
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_passes_its_own_tests_then_streams_and_stops(kind, tmp_path, record_property):
    project = generate(tmp_path / "a path with spaces", kind=kind)
    output = run("make", "test", cwd=project, env=environment_for(kind)).stdout
    python = run(project / ".venv/bin/python", "-V").stdout.strip()
    record_property(f"{kind} on {python}", re.search(r"\d+ passed.* in [\d.]+s", output)[0])
    assert "skipped" not in output or not os.environ.get("CI")

    with running(project / ".venv/bin/acme-agent", "demo", cwd=tmp_path) as (process, url):
        assert httpx.get(f"{url}/v1/search/stream?q=x").text.count("event: result") == 3
        answer = httpx.post(f"{url}/v1/chat", json=CHAT)
        assert answer.status_code == 404 if kind == "web" else "event: done" in answer.text
        process.terminate()
        assert process.wait(10) == 0
