"""How FastAPI's own errors become problems."""

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..problems import Problem, known_problem

MEDIA_TYPE = "application/problem+json"
_CODES = {401: "unauthorized", 403: "forbidden", 404: "not_found", 413: "body_too_large"}


@known_problem.register
def _invalid_request(error: RequestValidationError) -> Problem:
    """Say where and why, but not the value: FastAPI's own reply echoes the input."""
    faults = (f"{'.'.join(map(str, e['loc']))[:100]}: {e['msg']}" for e in error.errors()[:10])
    return Problem(422, "invalid_request", "; ".join(faults)[:1000])


@known_problem.register
def _http_exception(error: HTTPException) -> Problem:
    status = error.status_code
    code = _CODES.get(status, "invalid_request" if status < 500 else "internal")
    return Problem(status, code, error.detail, error.headers)
