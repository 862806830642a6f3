"""Prometheus metrics. Every label comes from the code or the settings, never from a client."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

requests = Counter("app_requests", "Requests, by how they ended", ["route", "outcome"])
in_flight = Gauge("app_requests_in_flight", "Requests admitted and not finished")
held_bytes = Gauge("app_held_bytes", "What work in flight is counted to cost in memory")
latency = Histogram("app_request_seconds", "Time to a reply's end", ["route"], buckets=_SECONDS)
calls = Counter("app_upstream_calls", "Attempts, by how they ended", ["upstream", "outcome"])
retries = Counter("app_upstream_retries", "Attempts after the first", ["upstream"])
pool_use = Gauge("app_pool_in_use", "Connections lent out", ["upstream"])
loop_lag = Histogram("app_event_loop_lag_seconds", "Timer lateness", buckets=(0.002, *_SECONDS[:9]))
tasks = Gauge("app_tasks", "Tasks in the event loop")
dropped_logs = Gauge("app_log_lines_dropped", "Lines lost because stderr was blocked")
# [agent:start]
first_token = Histogram("app_first_token_seconds", "Time to the first token", buckets=_SECONDS)
tokens = Counter("app_model_tokens", "Input includes cached; output, reasoning", ["model", "kind"])
fallbacks = Counter("app_model_fallbacks", "Steps that went to the fallback model", ["reason"])
# [agent:end]
