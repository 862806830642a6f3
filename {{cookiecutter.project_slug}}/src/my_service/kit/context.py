"""What travels with a request to every upstream call."""

from contextvars import ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="")
