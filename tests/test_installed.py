"""The default kind as a wheel, outside its checkout; and the README's other command."""

import json
import re
import sys

import httpx
import psutil

from .support import CHAT, ROOT, SERVICE, eventually, logged, run, running, tool


def test_help_version_and_a_missing_setting(command, tmp_path):
    assert "serve" in run(command, "--help").stdout
    assert run(command, "--version").stdout == "acme-agent 0.1.0\n"
    done = run(command, "serve", cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert done.stdout.count("\n") == 1
    assert "APP_MODEL_URL" in done.stdout


def test_a_missing_extra_is_named(command, tmp_path):
    (tmp_path / "mcp.json").write_text("{}")
    for extra, env in {
        "trio": {"APP_BACKEND": "trio"},
        "mcp": {"APP_MCP_CONFIG": "mcp.json"},
        "otel": {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"},
    }.items():
        done = run(command, "demo", cwd=tmp_path, env={"APP_PORT": "0"} | env, check=False)
        assert (done.returncode, f"`{extra}` extra" in done.stdout) == (2, True)


def test_it_streams_within_its_footprint(command, tmp_path, record_property):
    packages = json.loads(
        tool("uv", "pip", "list", "-q", "--format=json", "-p", command.parents[1]).stdout
    )
    with running(command, "demo", cwd=tmp_path) as (process, url):
        assert "event: done" in httpx.post(f"{url}/v1/chat", json=CHAT).text
        megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
    record_property("footprint", f"{len(packages) - 1} packages, {megabytes:.0f} MB")
    assert len(packages) - 1 <= 40
    assert megabytes <= 90


def test_the_demo_shows_all_four_and_says_where_the_project_is(tmp_path):
    output = run(sys.executable, ROOT / "scripts/demo.py", tmp_path).stdout
    for words in ("scripted model.", "504 call_timeout", "502 upstream_error", "[shutting_down]"):
        assert words in output
    assert re.findall(r"'orders': (\d)", output) == ["0", "1"]
    assert re.findall(r"'released': (\d)", output) == ["0", "1"]
    assert str(tmp_path / "acme-agent") in output


def test_the_dev_command_restarts_when_a_file_changes(command, tmp_path):
    (tmp_path / "src").mkdir()
    dev = [sys.executable, SERVICE / "scripts/dev.py", command, "demo"]
    with running(*dev, cwd=tmp_path) as (process, _):
        try:
            for starts, name in enumerate([".env", ".env", "src/a.py"], 2):
                (tmp_path / "saved").write_text("")
                (tmp_path / "saved").rename(tmp_path / name)
                eventually(lambda starts=starts: logged(tmp_path).count('"serving"') >= starts)
        finally:
            process.terminate()
            process.wait(15)
