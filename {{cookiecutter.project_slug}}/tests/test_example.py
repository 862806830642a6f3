"""Copy from these. In-process tests are quick. A drill uses a real process and real sockets."""

from unittest.mock import Mock

# [agent:start]
import pytest

# [agent:end]
from my_service.agent.tools import search  # [agent]
from my_service.app import app
from my_service.demo.server import Call
from my_service.service import Resources, get_resources

from .kit.support.service import raw_request
from .kit.support.upstream import answer_with, assert_released, wait_for_calls


def test_a_search_asks_every_source(client):
    assert list(client.get("/v1/search?q=cats").json()["results"]) == ["docs", "news", "wiki"]
    assert client.get("/v1/search/stream?q=cats").text.count("event: result") == 3


def test_one_failure_fails_the_search_unless_it_is_partial(client, upstream):
    upstream.scripts["/news"] = answer_with(400)
    assert client.get("/v1/search?q=cats").json()["code"] == "upstream_error"
    assert client.get("/v1/search?q=cats&partial=true").json()["errors"] == {
        "news": "upstream_error"
    }


def test_an_upstream_can_be_mocked_with_respx(client, upstream, respx_mock):
    respx_mock.get(params={"q": "cats"}).respond(json="mocked")
    assert client.get("/v1/search?q=cats").json()["results"]["news"] == "mocked"
    assert not upstream.calls


def test_resources_can_be_replaced(client, upstream):
    app.dependency_overrides[get_resources] = lambda: Mock(Resources, sources={})
    assert client.get("/v1/search?q=cats").json()["results"] == {}
    assert not upstream.calls


# [agent:start]
@pytest.mark.anyio
async def test_a_tool_is_an_ordinary_function(context):
    assert await search(context, "docs", "cats") == {"from": "docs", "q": "cats"}


# [agent:end]
def test_drill_a_source_that_drips_is_timed_out_and_hung_up_on(serve, upstream):
    upstream.scripts["/news"] = Call.drip
    assert serve(call_timeout=0.5).get("/v1/search?q=cats").json()["code"] == "call_timeout"
    assert_released(upstream.calls_to("/news"))


def test_drill_a_search_that_outlasts_the_drain_is_told_why(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    service = serve(drain_timeout=0.1)
    with service.connect(raw_request("/v1/search?q=cats")) as connection:
        wait_for_calls(upstream, 3)
        service.signal()
        assert b"shutting_down" in connection.recv(4096)
    assert service.wait() == 0
