"""What is measured, and against whom."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Work:
    title: str
    path: str
    clients: int
    rivals: dict[str, float | None] = field(default_factory=dict)
    """Each rival, and the target for its CPU over ours."""
    stream: bool = True
    tokens: int = 200
    pause: float = 0
    sources: int = 3
    tools: int = 3
    history_bytes: int = 0
    settings: dict[str, str] = field(default_factory=dict)
    stored_turns: int = 0
    """Turns in each conversation before a client starts a new one."""
    conversations: int = 0
    """How many the database holds beforehand."""


def _turn(title: str, clients: int, pause: float, pydantic: float, sdk: float) -> Work:
    return Work(title, "/v1/chat", clients, {"pydantic-ai": pydantic, "openai": sdk}, pause=pause)


def _fan_out(clients: int, httpx: float, httpx2: float) -> Work:
    rivals = {"httpx": httpx, "httpx2": httpx2, "aiohttp": None}
    return Work(f"Fan-out, {clients} clients", "/v1/search", clients, rivals, stream=False)


HEADLINE = {
    "turn-50": _turn("Agent turn, 50 clients, no pause", 50, 0, 15, 2.5),
    "turn-20": _turn("Agent turn, 20 clients, 10 ms a token", 20, 0.01, 5, 2),
    "turn-200": _turn("Agent turn, 200 clients, 10 ms a token", 200, 0.01, 10, 2),
    "fan-10": _fan_out(10, 4, 1.2),
    "fan-100": _fan_out(100, 8, 2),
}

_TURN = Work("", "/v1/chat", 20, {"openai": None})
_FAN = Work("", "/v1/search", 50, {"httpx2": None, "aiohttp": None}, stream=False)
_STREAMS = replace(_TURN, title="1,000 open streams", clients=1000, tokens=10, pause=0.5, tools=0)
_TRIO = replace(_FAN, rivals={}, settings={"APP_BACKEND": "trio"})
_LIMITED = replace(_FAN, rivals={}, settings={"APP_MAX_REQUESTS": "100"})

WIDE = {
    "plain": replace(_TURN, title="Plain reply", stream=False),
    "openai": replace(_TURN, title="OpenAI-style stream", path="/v1/chat/completions"),
    "search-stream": replace(_FAN, title="Streamed search", path="/v1/search/stream", stream=True),
    "history-400k": replace(_TURN, title="0.4 MB conversation", clients=4, history_bytes=400_000),
    "history-4m": replace(_TURN, title="4 MB conversation", clients=4, history_bytes=4_000_000),
    "tokens-2k": replace(_TURN, title="2,000-token answer", clients=4, tokens=2000),
    "tokens-20k": replace(_TURN, title="20,000-token answer", clients=4, tokens=20_000),
    "sources-5": replace(_FAN, title="5 sources", clients=10, sources=5),
    "sources-50": replace(_FAN, title="50 sources", clients=10, sources=50),
    "streams-1000": _STREAMS,
    "streams-1000-tools": replace(_STREAMS, title="The same, after 3 tools each", tools=3),
    "trio-10": replace(_TRIO, title="Fan-out on trio, 10 clients", clients=10),
    "trio-100": replace(_TRIO, title="Fan-out on trio, 100 clients", clients=100),
    "limit-1x": replace(_LIMITED, title="At the admission limit", clients=100),
    "limit-2x": replace(_LIMITED, title="At twice the admission limit", clients=200),
}

_UNSTORED = replace(_TURN, rivals={})
_READ = Work("", "/v1/conversations", 10, stream=False)

# These run the durable-agent kind, on SQLite.
STORED = {
    "unstored": replace(_UNSTORED, title="Turn, not stored"),
    "stored": replace(_UNSTORED, title="Turn, stored (10 to a conversation)", stored_turns=10),
    "read-1k": replace(_READ, title="Read a conversation among 1,000", conversations=1000),
    "read-100k": replace(_READ, title="Read a conversation among 100,000", conversations=100_000),
}
