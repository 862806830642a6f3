import os
import sys
import threading
import time

import pytest

from my_service.demo import model
from my_service.demo.server import Call
from my_service.kit.agent import Registry
from my_service.kit.context import request_id

from ..fixture import tools
from ..fixture.tools import Context
from ..support.events import read_events
from ..support.service import raw_request
from ..support.upstream import answer_with, in_turn, quick_source
from ..support.waiting import eventually, is_gone, takes
from .chat import QUESTION, STREAMED, results, search, tools_then_report

RUNAWAY = ("find_matches", {"pattern": "(a+)+b", "text": "a" * 60})


def test_the_schema_comes_from_the_signature():
    tool = Registry()

    @tool()
    async def weather(context: Context, city: str, days: int = 1) -> str:
        """Forecast."""

    schema = tool["weather"].parameters
    assert (list(schema["properties"]), schema["required"]) == (["city", "days"], ["city"])
    with pytest.raises(TypeError, match="docstring"):
        tool()(lambda: None)


def test_failures_go_back_to_the_model(serve, upstream):
    upstream.scripts |= {"/news": Call.hang, "/wiki": answer_with(503)}
    calls = (
        search("news"),
        search("wiki"),
        search("other"),
        ("search", {"query": 1}),
        ("made_up", {}),
    )
    upstream.scripts[model.PATH] = tools_then_report(*calls)
    events = list(read_events(serve(call_timeout=1).post("/v1/chat", json=STREAMED)))
    outcomes = {data["id"]: data["outcome"] for name, data in events if name == "tool_result"}
    assert outcomes == {"c0": "timed_out"} | dict.fromkeys(["c1", "c2", "c3", "c4"], "failed")
    expected = ["timed out", "wiki answered 503", "no such source", "source: Field", "no such tool"]
    assert all(words in result for words, result in zip(expected, results(upstream), strict=True))
    assert len(upstream.calls_to("/wiki")) == 3  # The tool's retries do not multiply the source's.
    assert events[-1][0] == "done"


def test_results_and_calls_are_bounded(serve, upstream):
    upstream.scripts["/docs"] = lambda call: call.reply("x" * 5000)
    upstream.scripts[model.PATH] = tools_then_report(*[search("docs")] * 3)
    serve(max_tool_calls=2, max_tool_result_chars=100).post("/v1/chat", json=QUESTION)
    first, _, third = results(upstream)
    assert first == "x" * 100 + "\n[truncated: this is the first 100 of 5000 characters]"
    assert "not run" in third
    assert len(upstream.calls_to("/docs")) == 2


def add_tools():
    async def post(context: Context, path: str):
        """Post."""
        return await context.sources["docs"].post_json(path, {})

    for name, repeatable in (("pay", False), ("look", True)):
        post.__name__ = name
        tools.tool(repeatable=repeatable)(post)


def test_only_a_repeatable_tool_is_repeated(serve, upstream):
    for path in ("/docs/pay", "/docs/look"):
        upstream.scripts[path] = in_turn(answer_with(503), quick_source)
    upstream.scripts[model.PATH] = tools_then_report(
        ("pay", {"path": "pay"}), ("look", {"path": "look"})
    )
    serve(add_tools).post("/v1/chat", json=QUESTION)
    assert (len(upstream.calls_to("/docs/pay")), len(upstream.calls_to("/docs/look"))) == (1, 2)


def test_the_blocking_tools_work(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(
        ("search_notes", {"phrase": "DISCONNECTS"}),
        ("find_matches", {"pattern": r"\d+", "text": "é1 22"}),
        ("find_matches", {"pattern": "(", "text": ""}),
    )
    serve().post("/v1/chat", json=QUESTION)
    notes, matches, invalid = results(upstream)
    assert "When a client disconnects" in notes
    assert matches == '["1","22"]'
    assert "not a valid" in invalid


def make_the_notes_endless():
    class Endless:
        name = "endless.md"

        def glob(self, pattern):
            return [self]

        def open(self, encoding):
            return self

        def __enter__(self):
            os.write(2, f"reading for {request_id.get()}\n".encode())
            return iter(lambda: time.sleep(0.01) or "", None)

        def __exit__(self, *_):
            assert threading.current_thread() is not threading.main_thread()
            os.write(2, b"thread stopped\n")

    tools.NOTES = Endless()


def test_a_thread_stops_at_its_deadline_and_knows_its_request(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(("search_notes", {"phrase": "x"}))
    service = serve(make_the_notes_endless, call_timeout=0.5)
    with takes(0.5):
        service.post("/v1/chat", json=QUESTION, headers={"x-request-id": "abc"})
    assert "timed out" in results(upstream)[0]
    assert "reading for abc" in service.log
    assert "thread stopped" in service.log


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("end", ["deadline", "shutdown"])
def test_blocking_tools_delay_nothing_and_leave_no_child(serve, upstream, end):
    upstream.scripts[model.PATH] = tools_then_report(RUNAWAY, ("search_notes", {"phrase": "x"}))
    service = serve(make_the_notes_endless, drain_timeout=0.1)
    deadline = {"x_request_timeout_ms": 1500} if end == "deadline" else {}
    with service.connect(raw_request("/v1/chat", QUESTION, **deadline)) as client:
        [child] = eventually(service.process.children)
        with takes(0):
            assert service.get("/healthz").status_code == 200
            if end == "shutdown":
                service.signal()
                assert service.wait() == 0
        assert client.recv(4096).startswith(b"HTTP/1.1 50")
    assert is_gone(child)


def add_plain_functions():
    @tools.tool(timeout=0.3)
    def doze(seconds: float) -> str:
        """Block."""
        time.sleep(seconds)
        return "awake"


def test_a_plain_def_runs_in_a_thread_and_its_timeout_is_on_time(serve, upstream):
    upstream.scripts[model.PATH] = tools_then_report(
        ("doze", {"seconds": 0.01}), ("doze", {"seconds": 30})
    )
    service = serve(add_plain_functions)
    with takes(0.3):
        service.post("/v1/chat", json=QUESTION)
    quick, slow = results(upstream)
    assert (quick, "timed out" in slow, "may have taken effect" in slow) == ("awake", True, True)
