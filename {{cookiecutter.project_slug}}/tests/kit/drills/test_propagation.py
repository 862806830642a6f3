import pytest

from my_service.demo.server import Call

from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import assert_released, wait_for_calls
from ..support.waiting import eventually, takes


def test_a_malformed_deadline_is_a_400_and_a_longer_one_changes_nothing(serve, upstream):
    service = serve(request_budget=5)
    for value in ("soon", "-5", "0", "nan", "1e3", ""):
        response = service.get("/v1/search?q=x", headers={"x-request-timeout-ms": value})
        assert (response.status_code, ending(response)) == (400, "invalid_request")
    service.get("/v1/search?q=x", headers={"x-request-timeout-ms": "9" * 5000})
    assert 3000 < int(upstream.calls[0].headers["x-request-timeout-ms"]) <= 5000


@pytest.fixture
def chain(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    inner = serve()
    return serve(sources={"inner": f"{inner.url}/v1/search"}), inner


def test_a_callers_deadline_and_id_pass_through_two_services(chain, upstream):
    outer, _ = chain
    headers = {"x-request-timeout-ms": "800", "x-request-id": "trace-me"}
    with takes(0.8):
        assert ending(outer.get("/v1/search?q=x", headers=headers)) == "budget_exceeded"
    [call] = upstream.calls_to("/news")
    assert 0 < int(call.headers["x-request-timeout-ms"]) <= 800
    assert call.headers["x-request-id"] == "trace-me"
    assert_released([call])


def test_the_inner_service_stops_when_the_outer_ones_caller_gives_up(chain, upstream):
    outer, inner = chain
    with outer.connect(raw_request("/v1/search?q=x")):
        wait_for_calls(upstream, 3)
    assert_released(upstream.calls_to("/news"))
    assert eventually(lambda: inner.lines("request"))[0]["outcome"] == "client_left"
