from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE = "ab" * 16
TRACEPARENT = {"traceparent": f"00-{TRACE}-{'cd' * 8}-01"}


def collect_traces(upstream):
    """Make the practice upstream an OTLP receiver, and return the variables that name it."""
    upstream.scripts["/v1/traces"] = lambda call: call.reply(b"")
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}


def batches(upstream):
    requests = (
        ExportTraceServiceRequest.FromString(c.body) for c in upstream.calls_to("/v1/traces")
    )
    return [each for request in requests for each in request.resource_spans]


def spans(upstream):
    scopes = (scope for each in batches(upstream) for scope in each.scope_spans)
    return [span for scope in scopes for span in scope.spans if span.trace_id.hex() == TRACE]


def span_names(upstream):
    return {span.name for span in spans(upstream)}


def attributes_of(upstream, name):
    return as_dict(next(span for span in spans(upstream) if span.name == name).attributes)


def as_dict(attributes):
    return {each.key: each.value.string_value or each.value.int_value for each in attributes}
