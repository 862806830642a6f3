"""What the kit adds to an OpenAPI document."""

from typing import Any

from fastapi import FastAPI

from ..problems import ProblemBody
from .exchange import MEDIA_TYPE

Responses = dict[int | str, dict[str, Any]]

OPENAPI_RESPONSES: Responses = {
    statuses: {
        "description": "A problem. `code` says which.",
        "content": {MEDIA_TYPE: {"schema": ProblemBody.model_json_schema()}},
    }
    for statuses in ("4XX", "5XX")
}
OPENAPI_STREAM: Responses = {200: {"content": {"text/event-stream": {}}}}


def document_keys(app: FastAPI) -> None:
    """Declare the bearer key, so that /docs offers a place for it."""
    build = app.openapi

    def openapi() -> dict[str, Any]:
        schema = build()
        schemes = schema.setdefault("components", {}).setdefault("securitySchemes", {})
        schemes["bearer"] = {"type": "http", "scheme": "bearer"}
        schema["security"] = [{"bearer": []}, {}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
