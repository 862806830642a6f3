"""The one map from errors to RFC 9457 problem replies."""

import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ..concurrency.deadlines import BudgetExceeded, CallTimeout
from ..concurrency.drain import Overloaded, ShuttingDown
from ..concurrency.unwrap import leaves
from ..upstream.errors import UpstreamError

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
_CODES = {401: "unauthorized", 403: "forbidden", 404: "not_found", 413: "body_too_large"}
_TITLES = {status.value: status.phrase for status in HTTPStatus}


class ProblemBody(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: Any
    code: str
    request_id: str


class Problem(Exception):
    """Raise it to answer with this status and code. The client sees `detail`."""

    def __init__(
        self, status: int, code: str, detail: object, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers or {}

    def not_to_retry(self, because: str, *, status: int | None = None) -> "Problem":
        """The same problem, for a request that would do harm if it were sent again.

        The SDKs of OpenAI and Anthropic obey the header that this adds.
        """
        headers = {
            name: text for name, text in self.headers.items() if name.lower() != "retry-after"
        }
        headers["x-should-retry"] = "false"
        detail = f"{self.detail}. {because}" if isinstance(self.detail, str) else self.detail
        return Problem(status or self.status, self.code, detail, headers)

    def body(self, request_id: str) -> ProblemBody:
        return ProblemBody(
            title=_TITLES.get(self.status, "Error"),
            status=self.status,
            detail=self.detail,
            code=self.code,
            request_id=request_id,
        )


def known_problem(error: BaseException) -> Problem | None:
    match error:
        case Problem():
            return error
        case BudgetExceeded():
            return Problem(504, "budget_exceeded", str(error))
        case CallTimeout():
            return Problem(504, "call_timeout", str(error))
        case UpstreamError():
            return Problem(502, "upstream_error", str(error))
        case Overloaded():
            return Problem(503, "overloaded", str(error), {"retry-after": "1"})
        case ShuttingDown():
            return Problem(503, "shutting_down", str(error), {"retry-after": "1"})
        case RequestValidationError():
            # Where and why, but not the value: FastAPI's own reply echoes the input.
            faults = (
                f"{'.'.join(map(str, e['loc']))[:100]}: {e['msg']}" for e in error.errors()[:10]
            )
            return Problem(422, "invalid_request", "; ".join(faults)[:1000])
        case HTTPException(status_code=status):
            code = _CODES.get(status, "invalid_request" if status < 500 else "internal")
            return Problem(status, code, error.detail, error.headers)
    return None


def worst_leaf(
    error: BaseException, handled: Callable[[BaseException], bool] = lambda leaf: False
) -> BaseException:
    """The leaf that speaks for a group: a bug, then a spent budget, then whichever came first.

    The others are logged here, so that no cause is lost.
    """

    def rank(leaf: BaseException) -> tuple[bool, bool]:
        return not (known_problem(leaf) or handled(leaf)), isinstance(leaf, BudgetExceeded)

    errors = leaves(error) or [error]
    worst = max(errors, key=rank)
    for leaf in errors:
        if leaf is not worst:
            _log_cause(leaf)
    return worst


def report(error: BaseException) -> Problem:
    """Log every cause in `error`, and return what the client may be told."""
    leaf = worst_leaf(error) if isinstance(error, BaseExceptionGroup) else error
    return _log_cause(leaf) or Problem(500, "internal", "an unexpected error occurred")


def _log_cause(error: BaseException) -> Problem | None:
    problem = known_problem(error)
    if isinstance(error, UpstreamError):
        log.warning("%s", error, extra={"upstream": error.upstream, "reason": error.reason})
    elif isinstance(error, CallTimeout):
        log.warning("%s", error)
    elif problem is None:
        log.error("unexpected error", exc_info=error)
    return problem


OPENAPI_RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": "A problem. `code` says which.",
        "content": {MEDIA_TYPE: {"schema": ProblemBody.model_json_schema()}},
    }
    for statuses in ("4XX", "5XX")
}
