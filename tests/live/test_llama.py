"""The generated service against a real llama.cpp server. It proves the wire, not the answers."""

import json
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from ..support import ROOT, eventually, run, running
from .gguf_from_hub import convert

CACHE = ROOT / ".cache/live"


def llama_server():
    installed = shutil.which("llama-server") or shutil.which(CACHE / "llama/bin/llama-server")
    if not installed:
        assert shutil.which("micromamba"), "put llama-server or micromamba on PATH"
        run("micromamba", "create", "-qy", "-p", CACHE / "llama", "-c", "conda-forge", "llama.cpp")
    return installed or CACHE / "llama/bin/llama-server"


@pytest.fixture(scope="module")
def llama():
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (CACHE / "model.gguf").exists():
        convert(CACHE / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--port {port} --offline --ctx-size 4096 --parallel 1 --temp 0 --slots".split()
    files = [
        "-m",
        CACHE / "model.gguf",
        "--chat-template-file",
        Path(__file__).with_name("chat.jinja"),
    ]

    def ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with subprocess.Popen([llama_server(), *files, *options]) as process:
        try:
            eventually(ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def client(command, llama, tmp_path):
    env = {"APP_MODEL_URL": f"{llama}/v1", "APP_MODEL_NAME": "smol", "APP_MODEL_IDLE_TIMEOUT": "80"}
    env["APP_SOURCES"] = json.dumps({"docs": f"{llama}/health"})  # It answers any query with JSON.
    with (
        running(command, "serve", cwd=tmp_path, env=env) as (_, url),
        httpx.Client(base_url=url, timeout=120) as client,
    ):
        yield client


def events(client, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    with client.stream("POST", "/v1/chat", json={"messages": messages, "stream": True}) as response:
        lines = (line for line in response.iter_lines() if line and not line.startswith(":"))
        for name in lines:
            yield name.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))


def test_an_answer(client):
    *tokens, (name, done) = events(client, "What is the capital of France?")
    assert "Paris" in "".join(data["text"] for _, data in tokens)
    assert (name, done["finish_reason"]) == ("done", "stop")
    assert done["usage"]["completion_tokens"] >= len(tokens) > 1


def test_a_tool_call(client):
    # A model this small calls a tool only by following examples.
    examples = []
    for word in ("budget", "timeout", "client"):
        call = json.dumps({"name": "search", "arguments": {"source": "docs", "query": word}})
        examples += [f"Look up: {word}", f"<tool_call>\n{call}\n</tool_call>"]
    stream = events(client, *examples, "Look up: shutdown")
    result = next(data for name, data in stream if name == "tool_result")
    assert (result["name"], result["outcome"]) == ("search", "done")
    assert json.loads(result["content"]) == {"status": "ok"}
    assert next(stream)[0] != "error"  # The server accepts the history with that result in it.


def test_generation_stops_when_the_client_leaves(client, llama):
    def slot():
        return httpx.get(f"{llama}/slots", timeout=30).json()[0]

    stream = events(client, "Write a very long story about a lighthouse, in twenty chapters.")
    assert [next(stream)[0] for _ in range(3)] == ["token"] * 3
    assert slot()["is_processing"]
    stream.close()
    eventually(lambda: not slot()["is_processing"], timeout=3)
    assert slot()["next_token"][0]["has_next_token"]  # It was stopped. It had not finished.
