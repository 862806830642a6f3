import importlib
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.agent.mcp.config import ServerConfig, read_config
from my_service.kit.runtime.environment import SettingsError

from ..support.service import accepts_connections, free_port, raw_request
from ..support.waiting import eventually, is_gone
from .chat import QUESTION, results, search, tools_then_report

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": sys.executable, "args": [SERVER]}
VS_CODE = """{
    // A comment.
    "inputs": [],
    "servers": {
        "s": {"type": "stdio", "command": "x", "args": ["//x", "${workspaceFolder}"], "env": {"PORT": 1}},
        "old": {"type": "sse", "url": "http://a", "disabled": true}, /* Another. */
    },
}"""


@pytest.fixture
def start(serve, tmp_path):
    def start(servers, **settings):
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        return serve(mcp_config=tmp_path / "mcp.json", **settings)

    return start


@contextmanager
def http_server(port):
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as process:
        try:
            eventually(lambda: accepts_connections(port), 30)
            yield
        finally:
            process.kill()


def use(service, upstream, *tools):
    upstream.scripts[model.PATH] = tools_then_report(*tools)
    assert service.post("/v1/chat", json=QUESTION).json()["text"] == "ok"
    return results(upstream)


def wait_until_it_adds(service, upstream):
    eventually(lambda: use(service, upstream, ("s__add", {"a": 1, "b": 2})) == ["3"], 30)


def assert_cancellation_reaches_it(service, upstream, marker):
    upstream.scripts[model.PATH] = tools_then_report(("s__wait", {"marker": str(marker)}))
    with service.connect(raw_request("/v1/chat", QUESTION)):
        eventually(marker.with_suffix(".started").exists)
    eventually(marker.with_suffix(".cancelled").exists, 3)


def test_a_stdio_server_is_called_cancelled_and_restarted(start, upstream, tmp_path):
    service = start({"s": STDIO, "missing": {"command": "no-such-program"}})
    wait_until_it_adds(service, upstream)
    assert use(service, upstream, ("s__add", {"a": "x"}))[0].startswith("Error")
    text, refusal = use(service, upstream, ("s__read", {"path": "a"}), ("s__read", {"path": ""}))
    assert (text, "path is empty" in refusal) == ("[file:///a]\ntext", True)
    told, failed = use(service, upstream, ("s__report", {}), ("s__read", {"path": "locked"}))
    assert told.splitlines()[::2] == ["Two rows.", '{"rows":[1,2]}']
    assert "file:///rows.csv" in told
    assert "it is locked" in failed and '"until":"noon"' in failed
    offered = {t["function"]["name"]: t["function"] for t in upstream.calls[-1].json["tools"]}
    assert offered["s__report"]["parameters"] == {"type": "object", "properties": {}}
    assert_cancellation_reaches_it(service, upstream, tmp_path / "marker")
    died, searched = use(service, upstream, ("s__die", {}), search("docs"))
    assert (died[:5], json.loads(searched)["from"]) == ("Error", "docs")
    wait_until_it_adds(service, upstream)


def test_an_http_server_may_refuse_appear_and_restart(start, upstream, tmp_path):
    port = free_port()
    service = start({"s": {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"}})
    for attempt in ("first", "second"):
        assert use(service, upstream, ("s__add", {"a": 1, "b": 2}))[0].startswith("Error")
        with http_server(port):
            wait_until_it_adds(service, upstream)
            assert_cancellation_reaches_it(service, upstream, tmp_path / attempt)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_frozen_server_is_replaced_and_no_child_outlives_the_service(start, upstream, number):
    service = start({"s": STDIO | {"callTimeoutSeconds": 1}})
    wait_until_it_adds(service, upstream)
    if number == signal.SIGTERM:
        assert "timed out" in use(service, upstream, ("s__freeze", {}))[0]
        wait_until_it_adds(service, upstream)
    use(service, upstream, ("s__freeze", {}))
    children = service.process.children(recursive=True)
    assert len(children) == 3
    service.signal(number)
    assert service.wait() == (0 if number == signal.SIGTERM else -number)
    eventually(lambda: all(map(is_gone, children)), 3)


def test_a_server_that_never_answers_costs_only_its_own_tools(start, upstream):
    upstream.scripts["/mcp"] = Call.hang
    service = start({"s": {"url": f"{upstream.url}/mcp", "headers": {"x-key": "k"}}})
    assert "docs" in use(service, upstream, search("docs"))[0]
    assert upstream.calls_to("/mcp")[0].headers["x-key"] == "k"


def test_neither_a_result_that_breaks_its_schema_nor_a_servers_secret_is_logged(start, upstream):
    service = start(
        {"s": STDIO | {"env": {"TOKEN": "${MINE}"}}},
        env={"MINE": "hunter2", "HTTPS_PROXY": "http://127.0.0.1:1"},
    )
    wait_until_it_adds(service, upstream)
    given = service.process.children(recursive=True)[-1].environ()
    assert ("HTTPS_PROXY" in given, "MINE" in given) == (True, False)
    assert "may have taken effect" in use(service, upstream, ("s__add", {"a": 13, "b": 0}))[0]
    eventually(lambda: "no usable result" in service.log)
    assert service.lines("MCP server output")[0]["text"].endswith("signing in with ***")
    assert not any(secret in service.log for secret in ("private", "hunter2"))


def test_a_tool_that_the_file_forbids_is_neither_offered_nor_run(start, upstream):
    limits = {"includeTools": ["add", "read", "w*", "typo"], "disabledTools": ["s__read"]}
    service = start({"s": STDIO | limits | {"excludeTools": ["wait"]}})
    wait_until_it_adds(service, upstream)
    assert "no such tool" in use(service, upstream, ("s__read", {"path": "a"}))[0]
    offered = [tool["function"]["name"] for tool in upstream.calls[-1].json["tools"]]
    assert [name for name in offered if name.startswith("s__")] == ["s__add"]
    assert service.lines("MCP server s has no tool that matches typo")


def test_a_tool_that_needs_approval_is_not_run_in_a_chat(start, upstream):
    service = start({"s": STDIO | {"needsApproval": ["re*"]}})
    wait_until_it_adds(service, upstream)
    assert "nobody can be asked" in use(service, upstream, ("s__read", {"path": "a"}))[0]
    with_a_typo = ServerConfig.model_validate({"command": "x", "needsApproval": ["raed"]})
    assert with_a_typo.must_ask(["read"], ["read", "add"])


def test_references_expand_except_in_entries_that_are_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "k")
    on = {"url": "http://${HOST_OF_S:-a}/", "headers": {"key": "Bearer ${env:MINE}"}}
    off = {"command": "${UNSET}"}
    servers = {"on": on, "a": off | {"enabled": False}, "b": off | {"disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    [server] = read_config(tmp_path / "mcp.json").values()
    assert (server.url, server.headers) == ("http://a/", {"key": "Bearer k"})


def test_the_file_is_read_as_people_save_it_and_mistakes_are_named(tmp_path, caplog):
    path = tmp_path / "mcp.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n"mcpServers": {"s": {"command": "x", "autoApprove": []}}}')
    assert read_config(path)["s"].command == "x"
    assert "`autoApprove` has no effect" in caplog.text
    path.write_text(VS_CODE)
    [server] = read_config(path).values()
    assert (server.args, server.env) == (["//x", str(Path.cwd())], {"PORT": "1"})
    for text, words in {
        '{"mcpServers": {}': "not valid JSON.*line 1",
        '{"mcpServers": {}, "mcpServers": {}}': "Duplicate",
        "{}": "mcpServers",
        '{"mcpServers": {"s": {}}}': "mcpServers.s.*`command` or `url`",
        '{"mcpServers": {"s": {"type": "sse", "url": "http://a"}}}': "mcpServers.s.type",
        '{"mcpServers": {"s": {"command": "x", "denyTools": []}}}': "s.denyTools: an unknown key",
        '{"mcpServers": {}, "excludeTools": []}': "excludeTools: an unknown key",
        '{"mcpServers": {"s": {"command": "x", "args": ["${UNSET}"]}}}': "s.args.0: .*UNSET",
    }.items():
        path.write_text(text)
        with pytest.raises(SettingsError, match=words):
            read_config(path)


def check_often():
    servers = importlib.import_module(read_config.__module__.replace(".config", ".servers"))
    servers._CHECK_EVERY = 0.1


def test_checks_that_are_refused_do_not_kill_a_call_in_flight(serve, upstream, tmp_path):
    def relay(call):
        if b"tools/list" in call.body and marker.with_suffix(".started").exists():
            return call.reply({}, 429)
        headers = {name: each for name, each in call.headers.items() if name != "host"}
        reply = client.request(call.method, "/mcp", headers=headers, content=call.body)
        call.reply(
            reply.content, reply.status_code, {"content-type": reply.headers["content-type"]}
        )

    port, marker, upstream.scripts["/mcp"] = free_port(), tmp_path / "marker", relay
    (tmp_path / "mcp.json").write_text(
        json.dumps({"servers": {"s": {"url": f"{upstream.url}/mcp"}}})
    )
    with (
        http_server(port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False) as client,
    ):
        service = serve(check_often, mcp_config=tmp_path / "mcp.json")
        wait_until_it_adds(service, upstream)
        assert use(service, upstream, ("s__wait", {"marker": str(marker), "seconds": 1})) == [
            "waited"
        ]
