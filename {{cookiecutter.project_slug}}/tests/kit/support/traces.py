from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE = "ab" * 16
TRACEPARENT = {"traceparent": f"00-{TRACE}-{'cd' * 8}-01"}


def collect_traces(upstream):
    """Make the practice upstream an OTLP receiver, and return the variables that name it."""
    upstream.scripts["/v1/traces"] = lambda call: call.reply(b"")
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}


def span_names(upstream):
    batches = (
        ExportTraceServiceRequest.FromString(c.body) for c in upstream.calls_to("/v1/traces")
    )
    scopes = (scope for b in batches for each in b.resource_spans for scope in each.scope_spans)
    return {span.name for scope in scopes for span in scope.spans if span.trace_id.hex() == TRACE}
