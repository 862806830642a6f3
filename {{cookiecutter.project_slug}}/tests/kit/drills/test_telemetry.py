import os

from my_service.demo.server import Call

from ..support.service import free_port
from ..support.traces import (
    TRACE,
    TRACEPARENT,
    as_dict,
    attributes_of,
    batches,
    collect_traces,
    span_names,
)
from ..support.waiting import eventually, takes


def test_each_request_has_one_line_and_bounded_labels(serve, upstream):
    service = serve(call_timeout=0.6)
    service.get("/v1/search?q=x", headers={"x-request-id": "first"})
    upstream.scripts["/news"] = Call.hang
    service.get("/v1/search?q=x", headers={"x-request-id": "not an id"})
    service.get("/made-up-path")
    eventually(lambda: len(service.lines("request")) == 3)
    done, late, _ = service.lines("request")
    assert (done["request_id"], done["outcome"], done["route"]) == ("first", "done", "/v1/search")
    assert (late["outcome"], late["detail"]) == ("call_timeout", "news timed out after 0.6 s")
    assert " " not in late["request_id"]

    assert "made-up" not in service.get("/metrics").text
    assert service.metric("app_requests_total", outcome="call_timeout") == 1
    assert service.metric("app_request_seconds_count", route="/v1/search") == 2
    assert service.metric("app_upstream_calls_total", upstream="news", outcome="timed_out") == 1
    assert service.metric("app_event_loop_lag_seconds_count") > 0
    assert "traceparent" not in upstream.calls[0].headers


def block_the_log():
    pipe = os.pipe()
    os.dup2(pipe[1], 2)


def test_a_blocked_log_pipe_freezes_neither_the_service_nor_its_exit(serve):
    port = free_port()
    service = serve(block_the_log, port=port, ready=False)
    service.wait_until_ready(f"http://127.0.0.1:{port}")
    for _ in range(400):  # Well over a pipe's 64 KiB.
        assert service.get("/nowhere", headers={"x-request-id": "x" * 128}).status_code == 404


def test_spans_reach_a_collector_and_the_trace_is_passed_on(serve, upstream):
    serve(env=collect_traces(upstream)).get("/v1/search?q=private", headers=TRACEPARENT)
    assert TRACE in upstream.calls_to("/news")[0].headers["traceparent"]
    eventually(lambda: {"GET /v1/search", "GET"} <= span_names(upstream))
    expected = {"http.response.status_code": 200, "server.address": "127.0.0.1"}
    assert expected.items() <= attributes_of(upstream, "GET").items()
    assert not any(b"private" in call.body for call in upstream.calls)


def test_a_dead_collector_does_not_delay_the_exit(serve, upstream):
    upstream.scripts["/v1/traces"] = Call.hang
    service = serve(env={"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url})
    service.get("/v1/search?q=x")
    with takes(0.2):
        service.signal()
        assert service.wait() == 0


def write_a_dotenv():
    with open(".env", "w") as file:
        file.write("OTEL_PROPAGATORS=b3\nOTEL_RESOURCE_ATTRIBUTES=service.name=checkout\n")


def test_the_standard_variables_are_obeyed_or_refused_by_name(serve, upstream):
    env = collect_traces(upstream)
    serve(write_a_dotenv, env=env).get("/v1/search?q=x", headers={"b3": f"{TRACE}-{'cd' * 8}-1"})
    assert upstream.calls_to("/news")[0].headers["b3"].startswith(TRACE)
    resource = eventually(lambda: batches(upstream))[0].resource
    assert as_dict(resource.attributes)["service.name"] == "checkout"
    for name, value in {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_PROPAGATORS": "xray",
        "OTEL_TRACES_EXPORTER": "zipkin",
    }.items():
        service = serve(env=env | {name: value}, ready=False)
        assert service.wait() == 2
        assert name in service.log
