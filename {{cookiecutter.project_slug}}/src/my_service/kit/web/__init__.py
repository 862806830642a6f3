"""The life of a request: admission, budget, disconnects, problem replies and the server."""

import fastapi

# Checked on import, because this folder is also copied into apps that pin their own FastAPI.
if tuple(map(int, fastapi.__version__.split(".")[:2])) < (0, 170):
    raise ImportError(
        f"FastAPI {fastapi.__version__} is too old for protect(): cancelling a request would cut "
        "the cleanup of its `yield` dependencies. Install FastAPI 0.170 or later."
    )
