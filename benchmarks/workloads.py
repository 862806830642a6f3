"""What is measured, and against whom."""

from dataclasses import dataclass, field, replace
from typing import Literal

BARE = ", bare"
"""Ends the name of a rival that has no request id, log line or metrics."""


@dataclass(frozen=True)
class Work:
    title: str
    kind: Literal["chat", "run", "search", "read", "order", "upload", "download", "echo"]
    path: str
    clients: int
    rivals: dict[str, float | None] = field(default_factory=dict)
    """Each rival, and the target for its CPU over ours."""
    rounds: int = 1
    stream: bool = True
    tokens: int = 200
    pause: float = 0
    sources: int = 3
    tools: int = 3
    size: int = 0
    """Bytes of history, of a body or of a message."""
    tls: bool = False
    mcp: bool = False
    database: Literal["sqlite", "postgresql"] | None = None
    """With one, it is the durable-agent kind that runs."""
    settings: dict[str, str] = field(default_factory=dict)
    stored_turns: int = 0
    """Turns in each conversation before a client starts a new one."""
    conversations: int = 0
    """How many the database holds beforehand."""


def _turn(title: str, clients: int, pause: float, target: float) -> Work:
    rivals = {"openai" + BARE: target, "openai": None, "pydantic-ai": None}
    return Work(f"Agent turn, {title}", "chat", "/v1/chat", clients, rivals, 3, pause=pause)


def _fan_out(title: str, path: str, clients: int, **rivals: float | None) -> Work:
    return Work(f"{title}, {clients} clients", "search", path, clients, rivals, 3, stream=False)


def _with_get_json(clients: int, httpx2: float) -> Work:
    rivals = {"httpx": None, "httpx2": httpx2, "aiohttp": 0.75, "aiohttp" + BARE: None}
    return _fan_out("Fan-out", "/v1/search", clients, **rivals)


def _over_tls(work: Work, *rivals: str) -> Work:
    kept = {name: work.rivals[name] for name in rivals}
    return replace(work, title=f"{work.title}, TLS", tls=True, rivals=kept)


HEADLINE = {
    "turn-50": _turn("50 clients, no pause", 50, 0, 4.5),
    "turn-20": _turn("20 clients, 10 ms a token", 20, 0.01, 2),
    "turn-200": _turn("200 clients, 10 ms a token", 200, 0.01, 2.3),
    "fan-10": _with_get_json(10, 1.8),
    "fan-100": _with_get_json(100, 3),
}

OUTBOUND = {
    **{
        f"{key}-tls": _over_tls(HEADLINE[key], "openai" + BARE)
        for key in ("turn-50", "turn-20", "turn-200")
    },
    "fan-100-tls": _over_tls(HEADLINE["fan-100"], "httpx2", "aiohttp"),
    "get-10": _fan_out("Fan-out with client.get", "/own/search", 10, httpx2=1),
    "get-100": _fan_out("Fan-out with client.get", "/own/search", 100, httpx2=2),
}

_PLAIN: dict[str, float | None] = {"FastAPI": None}
_MB = 1_000_000

ROUTES = {
    "post": Work("POST, 1 kB", "order", "/own/orders", 20, _PLAIN, size=1000),
    "post-1m": Work("POST, 1 MB", "order", "/own/orders", 4, _PLAIN, size=_MB),
    "upload": Work("200 MB up", "upload", "/own/upload", 1, _PLAIN, size=200 * _MB),
    "download": Work("200 MB down", "download", "/own/download", 1, _PLAIN, size=200 * _MB),
    "echo": Work("WebSocket echo, 100 bytes", "echo", "/own/echo", 20, _PLAIN, size=100),
    "echo-1m": Work("WebSocket echo, 1 MB", "echo", "/own/echo", 2, _PLAIN, size=_MB),
}

_TURN = Work("", "chat", "/v1/chat", 20, {"openai": None})
_FAN = Work("", "search", "/v1/search", 50, {"httpx2": None, "aiohttp": None}, stream=False)
_STREAMS = replace(_TURN, title="1,000 open streams", clients=1000, tokens=10, pause=0.5, tools=0)
_TRIO = replace(_FAN, rivals={}, settings={"APP_BACKEND": "trio"})
_LIMITED = replace(_FAN, rivals={}, settings={"APP_MAX_REQUESTS": "100"})

WIDE = {
    "plain": replace(_TURN, title="Plain reply", stream=False),
    "openai": replace(_TURN, title="OpenAI-style stream", path="/v1/chat/completions"),
    "mcp": replace(_TURN, title="Turn with three MCP calls", mcp=True),
    "search-stream": replace(_FAN, title="Streamed search", path="/v1/search/stream", stream=True),
    "history-400k": replace(_TURN, title="0.4 MB conversation", clients=4, size=400_000),
    "history-4m": replace(_TURN, title="4 MB conversation", clients=4, size=4 * _MB),
    "tokens-2k": replace(_TURN, title="2,000-token answer", clients=4, tokens=2000),
    "tokens-20k": replace(_TURN, title="20,000-token answer", clients=4, tokens=20_000),
    "sources-5": replace(_FAN, title="5 sources", clients=10, sources=5),
    "sources-50": replace(_FAN, title="50 sources", clients=10, sources=50),
    "streams-1000": _STREAMS,
    "trio-100": replace(_TRIO, title="Fan-out on trio, 100 clients", clients=100),
    "limit-1x": replace(_LIMITED, title="At the admission limit", clients=100),
    "limit-2x": replace(_LIMITED, title="At twice the admission limit", clients=200),
}

_UNSTORED = replace(_TURN, rivals={}, database="sqlite", rounds=3)
_RUN = replace(_UNSTORED, kind="run", path="/v1/runs", rivals={"pydantic-ai on DBOS": 4})
_LONE_RUN = replace(_RUN, clients=1, rivals={"pydantic-ai on DBOS": None}, rounds=1)
_READ = Work("", "read", "/v1/conversations", 10, database="sqlite")

STORED = {
    "unstored": replace(_UNSTORED, title="Turn, not stored"),
    "stored": replace(_UNSTORED, title="Turn, stored (10 to a conversation)", stored_turns=10),
    "run": replace(_RUN, title="Run on SQLite, 20 clients"),
    "run-pg": replace(_RUN, title="Run on PostgreSQL, 20 clients", database="postgresql"),
    "run-1": replace(_LONE_RUN, title="Run on SQLite, 1 client"),
    "run-1-pg": replace(_LONE_RUN, title="Run on PostgreSQL, 1 client", database="postgresql"),
    "read-1k": replace(_READ, title="Read a conversation among 1,000", conversations=1000),
    "read-100k": replace(_READ, title="Read a conversation among 100,000", conversations=100_000),
}

EVERYTHING = HEADLINE | OUTBOUND | ROUTES | WIDE | STORED
