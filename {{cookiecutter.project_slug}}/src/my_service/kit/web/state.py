"""How routes get what the lifespan opened: by its type, so that mypy can check its use."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

STATE_KEY = "provided"


def provided(request: Mapping[str, Any], kind: type[T]) -> T:
    """Return the object of this class that the lifespan passed to `Runtime.provide`.

    `request` is a `Request`, a `WebSocket` or an ASGI scope. Call it from a dependency, so that
    tests can override it. Raises `RuntimeError` if there is no such object.
    """
    try:
        found: T = request["state"][STATE_KEY][kind]
    except KeyError:
        raise RuntimeError(
            f"the app's lifespan has not provided a {kind.__name__}. In a test, start the lifespan "
            "by writing `with TestClient(app) as client:`"
        ) from None
    return found
