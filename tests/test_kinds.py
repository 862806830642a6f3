"""Each kind is installed in a clean environment, and passes its own linters and tests."""

import glob
import os
import re
import shutil
import socket
import subprocess
import sys

import httpx
import pytest

from .support import CHAT, generate, logged, run, running

# Every supported Python gets the drills: hypercorn and asyncio stop differently on each.
RUNS = [
    ("durable-agent", "yes", "3.14"),
    ("agent", "yes", "3.11"),
    ("web", "yes", "3.13"),
    ("web", "no", "3.12"),
]
# On 3.11 every test runs. The others have the owner's tests and how it stops, and between them
# bodies, the network, and whatever storage changes.
HOW_IT_STOPS = "not kit or patterns or test_shutdown or test_departures or test_websockets"
LONGEST = "sqlite and (charges_twice or kill_9)"  # These still run on PostgreSQL.
WITH_STORAGE = f"(storage and not ({LONGEST})) or openapi or test_settings or test_deploy"
CHOSEN = {"3.12": HOW_IT_STOPS, "3.14": f"{HOW_IT_STOPS} or {WITH_STORAGE}"}
CHOSEN["3.13"] = f"{HOW_IT_STOPS} or test_stopping or test_bodies or test_network"


def find_python(version):
    """pyenv's come first, oldest first, because a release's first builds have the most quirks."""
    pyenv = sorted(glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python")))
    for path in filter(None, [*pyenv, shutil.which(f"python{version}")]):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    assert not os.environ.get("EVERY_PYTHON"), f"Python {version} is not installed"
    return sys.executable


def environment_for(version):
    floors = {"UV_RESOLUTION": "lowest-direct"} if version == "3.11" else {}
    return {"UV_PYTHON": find_python(version)} | floors


@pytest.mark.xdist_group("drills")  # One at a time: each runs several workers of its own.
@pytest.mark.parametrize(("kind", "example", "version"), RUNS)
def test_a_kind_passes_its_own_tests_then_streams_and_stops(
    kind, example, version, tmp_path, record_property
):
    project = generate(tmp_path / "a path with spaces", kind=kind, example=example)
    chosen = {"PYTEST_ADDOPTS": f"-k '{CHOSEN[version]}'"} if version in CHOSEN else {}
    if kind == "durable-agent":  # A thousand runs on each database would take three minutes.
        chosen["LEDGER_OPERATIONS"] = "500"
    output = run("make", "test", cwd=project, env=environment_for(version) | chosen).stdout
    python = run(project / ".venv/bin/python", "-V").stdout.strip()
    record_property(f"{kind} on {python}", re.search(r"\d+ passed.* in [\d.]+s", output)[0])
    assert "skipped" not in output or not os.environ.get("CI")

    with running(project / ".venv/bin/acme-agent", "demo", cwd=tmp_path) as (process, url):
        results = httpx.get(f"{url}/v1/search/stream?q=x").text.count("event: result")
        assert results == (3 if example == "yes" else 0)
        answer = httpx.post(f"{url}/v1/chat", json=CHAT)
        assert answer.status_code == 404 if kind == "web" else "event: done" in answer.text
        process.terminate()
        assert process.wait(10) == 0


@pytest.mark.parametrize("kind", ["agent", "durable-agent"])
def test_an_agent_without_the_example_passes_its_own_tests_and_runs_on_fastapi_dev(kind, tmp_path):
    project = generate(tmp_path / "out", kind=kind, example="no")
    run("make", "lint", "test-mine", cwd=project)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with socket.socket() as refuses:
        refuses.bind(("127.0.0.1", 0))
        model = f"http://127.0.0.1:{refuses.getsockname()[1]}/v1"
        (project / ".env").write_text(f"APP_MODEL_URL={model}\nAPP_MODEL_NAME=m\n")
        dev = [project / ".venv/bin/fastapi", "dev", "--no-reload", f"--port={port}"]
        with running(*dev, cwd=project, env={"COLUMNS": "200"}) as (process, url):
            reply = httpx.post(f"{url}/v1/chat", json=CHAT, timeout=30)
            assert reply.json()["code"] == "upstream_error"
            process.terminate()
            process.wait(15)
    assert "Application shutdown complete" in logged(project)
