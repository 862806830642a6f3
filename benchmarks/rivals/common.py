import json
import os
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

SOURCES: dict[str, str] = json.loads(os.environ["APP_SOURCES"])
MODEL_URL = os.environ["APP_MODEL_URL"]
# Connections for each pool: enough for the load, and all of them kept alive.
POOL = int(os.environ["BENCH_POOL"])


class Chat(BaseModel):
    messages: list[dict[str, str]]
    stream: bool = False


def sse(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


def create_app(lifespan: Any = None) -> FastAPI:
    app = FastAPI(lifespan=lifespan)
    if not os.environ["BENCH_BARE"]:
        from .observing import Observing  # A bare rival is spared the memory of its imports too.

        app.add_middleware(Observing)
    return app
