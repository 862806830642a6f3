"""What travels with a request: into its tasks, threads, log lines and upstream calls."""

from contextvars import ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="")
"""The current request's `X-Request-ID`. It is empty outside a request."""
