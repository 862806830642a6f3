"""The kit's durations and limits, with their reasons. They come from `APP_<NAME>` or `.env`."""

import ipaddress
import json
import re
from pathlib import Path  # [agent]
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,  # [agent]
)

import httpx
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from pydantic.functional_validators import field_validator  # [storage]
from pydantic.types import FilePath  # [agent]
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _check_url(value: str) -> str:
    try:
        url = httpx.URL(value)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or " " in value:
        raise ValueError("must be a URL that starts with http:// or https://")
    if (url.port or 0) > 65535:
        raise ValueError("has a port above 65535")
    return value


# How shells, Kubernetes, Windows, templates, examples and secret managers stand in for a value.
_STAND_IN = re.compile(r".*(\$\{|\$\(|\{\{).*|\$[A-Za-z_].*|%\w+%|<.*>|(op|vault|env)://.*")


def _check_key(key: SecretStr) -> SecretStr:
    if _STAND_IN.fullmatch(key.get_secret_value()):
        raise ValueError("a key is a reference or a placeholder that nothing has filled in")
    if not all("!" <= character <= "~" for character in key.get_secret_value()):
        raise ValueError("a key may hold only visible ASCII characters, and no spaces")
    return key


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return dict(pairs)


def parse_json(text: object) -> object:
    try:
        return json.loads(text, object_pairs_hook=_unique) if isinstance(text, str) else text
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error})") from None


def _split(text: object) -> object:
    if not isinstance(text, str):
        return text
    keys = [key.strip() for key in text.split(",") if key.strip()]
    if not keys or any(character in text for character in "[]\"'"):
        raise ValueError("must be keys separated by commas, with no quotes or brackets")
    return keys


def _parse_callers(text: object) -> object:
    """These messages quote nothing, because a key may be where a name should be."""
    callers = parse_json(text)
    if text == {}:  # The default.
        return text
    if not (isinstance(callers, dict) and callers) or not all(
        isinstance(keys, list) and all(isinstance(key, str) and key.strip() for key in keys)
        for keys in callers.values()
    ):
        raise ValueError('must be a JSON object from name to keys, such as {"shop": ["key"]}')
    if not all(re.fullmatch(r"\w([\w .:@+-]{0,61}\w)?", name) for name in callers):
        raise ValueError("a name is up to 63 letters and digits, with any of ' .:@+-' inside")
    every_key = [key for keys in callers.values() for key in {each.strip() for each in keys}]
    if len(set(every_key)) < len(every_key):
        raise ValueError("a key is listed under two names")
    return callers


def _list(text: object) -> object:
    return text.replace(",", " ").split() if isinstance(text, str) else text


def _check_origin(value: str) -> str:
    """As a browser writes it: in lower case, with no default port and no slash."""
    if value == "*":
        return value
    if not re.fullmatch(r"[a-zA-Z][\w+.-]*://[^/?#@*\\]+/?", value):
        raise ValueError("an origin is a scheme and a host, such as https://shop.example, or *")
    try:
        url = httpx.URL(value.lower())
    except httpx.InvalidURL:
        raise ValueError("an origin has a host or a port that is not valid") from None
    return f"{url.scheme}://{url.netloc.decode()}"


def _networks(text: object) -> object:
    if not isinstance(entries := _list(text), list):
        return entries
    if "*" in entries:
        entries = ["0.0.0.0/0", "::/0"]
    return [ipaddress.ip_network(each, strict=False) for each in entries]


def _check_prefix(value: str) -> str:
    if not re.fullmatch(r"[\w.~/-]*", value):
        raise ValueError("must be a path, such as /api")
    return f"/{value.strip('/')}".rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]
Key = Annotated[SecretStr, AfterValidator(_check_key)]
Callers = Annotated[dict[str, list[Key]], NoDecode, BeforeValidator(_parse_callers)]
NamedUrls = Annotated[dict[str, Url], NoDecode, BeforeValidator(parse_json)]
"""A JSON object from name to URL, in which a name that is given twice is an error."""
Timeout = Annotated[float, Field(gt=0, le=1e6)]
Wait = Annotated[float, Field(ge=0, le=1e6)]
AnyCase = BeforeValidator(lambda text: str(text).lower())
Origins = Annotated[
    list[Annotated[str, AfterValidator(_check_origin)]], NoDecode, BeforeValidator(_list)
]
Networks = Annotated[
    list[ipaddress.IPv4Network | ipaddress.IPv6Network], NoDecode, BeforeValidator(_networks)
]
Limit = Annotated[int, Field(ge=1)]
# [agent:start]


def _check_options(options: dict[str, Any]) -> dict[str, Any]:
    if ours := options.keys() & {"model", "messages", "stream", "tools"}:
        raise ValueError(f"may not set {', '.join(sorted(ours))}")
    return options


def _check_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, value in headers.items():
        text = value.get_secret_value()
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and text.isascii() and text.isprintable()):
            raise ValueError("a header's name or value has a character that HTTP does not allow")
    return headers


Json = BeforeValidator(parse_json)
ApiName = Annotated[Literal["chat", "responses", "anthropic", "google"], AnyCase]
Options = Annotated[dict[str, Any], NoDecode, Json, AfterValidator(_check_options)]
Headers = Annotated[dict[str, SecretStr], NoDecode, Json, AfterValidator(_check_headers)]


class ModelChoice(NamedTuple):
    api: str
    url: str
    name: str
    key: SecretStr | None
    options: dict[str, Any]
    headers: dict[str, SecretStr]


# [agent:end]


class KitSettings(BaseSettings):
    """Durations are seconds. Any timeout is valid beside any other: the earliest one wins."""

    model_config = SettingsConfigDict(
        env_prefix="APP_",
        env_ignore_empty=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
        frozen=True,
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    backend: Literal["asyncio", "trio"] = "asyncio"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"

    # Without keys only loopback is served, unless `auth` says who else does the checking: a gateway
    # ("none"), or your own `identify` in app.py ("custom").
    api_keys: Annotated[list[Key], NoDecode, BeforeValidator(_split)] = Field(default_factory=list)
    # A JSON object from a caller's name to its keys. Each of `api_keys` is a caller of its own.
    callers: Callers = Field(default_factory=dict)
    auth: Literal["none", "custom"] | None = None
    # The sites whose pages may call us from a browser.
    cors_origins: Origins = Field(default_factory=list)
    # Any client can send X-Forwarded-For, so it counts only from these addresses.
    trusted_proxies: Networks = Field(default_factory=list)
    # The prefix under which a proxy offers the service.
    root_path: Annotated[str, AfterValidator(_check_prefix)] = ""

    # One whole request, from its first body byte, retries included.
    request_budget: Timeout = 120
    # One attempt at an upstream, in total. Well below the budget, so that a fallback has time.
    call_timeout: Timeout = 10
    # How long cancelled work may go on awaiting, to roll back or release. It rarely needs 0.1 s.
    cancel_grace: Wait = 1
    # For each call that is safe to repeat, the first attempt included.
    max_attempts: Limit = 3
    # A comment on a quiet stream, because proxies drop those after 30 to 60 s.
    # A WebSocket is pinged this often.
    heartbeat: Timeout = 10
    # A client that accepts no bytes holds a slot and an upstream call for this long.
    send_timeout: Timeout = 15

    # In flight. Past it, a quick refusal is better than everyone timing out.
    max_requests: Limit = 1000
    # For each upstream, so that a slow one cannot take the connections of another.
    max_connections: Limit = 1000
    # A request body, a WebSocket message, a buffered upstream reply, or one upstream event.
    max_body_bytes: Limit = 8 * 1024 * 1024
    # In one JSON body. Each becomes an object, and nothing else runs while they are being made.
    max_body_values: Limit = 200_000
    # What bodies and replies in flight may cost in all. With it, the process stays under 600 MB.
    max_held_bytes: Limit = 256 * 1024 * 1024

    # Keep serving after the signal while readiness fails, until load balancers have noticed.
    drain_delay: Wait = 0
    # Then wait for work in flight. With a delay of 5, all three fit Kubernetes' default 30 s.
    drain_timeout: Wait = 20
    # Then cancel it, and allow this much for cleanup.
    cleanup_timeout: Timeout = 3

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.callers)

    @property
    def has_several_callers(self) -> bool:
        return len(self.api_keys) + len(self.callers) > 1 or self.auth == "custom"

    def keys_by_name(self) -> dict[str, list[str]]:
        return {name: [k.get_secret_value() for k in keys] for name, keys in self.callers.items()}

    # [agent:start]
    # An OpenAI-compatible base URL, which usually ends in /v1.
    model_url: Url = Field(repr=False)
    model_name: str
    model_api_key: Key | None = None
    # OpenAI's Chat Completions, or one of the APIs that need the `providers` extra.
    model_api: ApiName = "chat"
    # JSON objects, added to each call's body and headers.
    model_options: Options = Field(default_factory=dict)
    model_headers: Headers = Field(default_factory=dict)
    # One attempt at the model, in total: it may reason for minutes before a long answer.
    model_timeout: Timeout = 540
    # Without progress. Some servers send nothing while their model reasons or writes a tool call.
    model_idle_timeout: Timeout = 300
    # A chat request's budget. It is APP_REQUEST_BUDGET if only that is set.
    chat_budget: Timeout = 600
    # With a name, a second model. Without a URL it is on the same server, and has the same key.
    fallback_model_name: str | None = None
    fallback_model_url: Url | None = Field(None, repr=False)
    fallback_model_api_key: Key | None = None
    fallback_model_api: ApiName | None = None
    fallback_model_options: Options = Field(default_factory=dict)
    fallback_model_headers: Headers = Field(default_factory=dict)
    # How long the first may take to begin. It never gets more than half of the time that is left.
    fallback_after: Timeout = 30
    # Model calls for each request, and tool calls for each of those: models do loop.
    max_steps: Limit = 16
    max_tool_calls: Limit = 16
    # In and out, over all of a turn's model calls. The call that passes it is the last.
    max_turn_tokens: Limit = 2_000_000
    # A longer tool result is cut, before it fills the model's context.
    max_tool_result_chars: Limit = 32_000
    # A JSON file with an `mcpServers` object. Needs the `mcp` extra.
    mcp_config: FilePath | None = None
    # Without a database, where the hashes of keyed chats that had a side effect are kept. Unset, it
    # is under XDG_STATE_HOME or ~/.local/state.
    state_dir: Path | None = None

    def budget_of_a_chat(self) -> float:
        given = self.model_fields_set
        follows = "request_budget" in given and "chat_budget" not in given
        return self.request_budget if follows else self.chat_budget

    def first_model(self) -> ModelChoice:
        where = self.model_api, self.model_url, self.model_name, self.model_api_key
        return ModelChoice(*where, self.model_options, self.model_headers)

    def second_model(self) -> ModelChoice | None:
        if self.fallback_model_name is None:
            return None
        # The first model's credentials never go to another server.
        elsewhere = self.fallback_model_url and ModelChoice(
            "chat", self.fallback_model_url, "", None, {}, {}
        )
        base = elsewhere or self.first_model()
        return ModelChoice(
            self.fallback_model_api or base.api,
            base.url,
            self.fallback_model_name,
            self.fallback_model_api_key or base.key,
            self.fallback_model_options,
            base.headers | self.fallback_model_headers,
        )

    # [agent:end]
    # [storage:start]
    # A file is enough for one machine. Replicas on several need postgresql://...
    database_url: str = Field("sqlite:///data.db", repr=False)
    # One transaction, queueing included. Past it, a quick 503 is better than a pile-up.
    database_timeout: Timeout = 2
    # One execution of a run. Nobody is waiting on a connection, so it can be long.
    run_budget: Timeout = 600
    # Runs that have ended are deleted this long after they were accepted. Unset, they are kept.
    run_retention: Annotated[float, Field(gt=0, le=1e9)] | None = None
    # How long a run waits for a person. Then the model is told that nobody answered.
    approval_timeout: Annotated[float, Field(gt=0, le=1e8)] = 86_400
    # Of a stored conversation, for each model call: about 100,000 tokens. Older turns are left out.
    max_history_chars: Limit = 400_000
    # Queued or running, on all replicas together; and running on this one.
    max_runs: Limit = 1000
    run_concurrency: Limit = 32
    # A replica that is silent for this long loses its runs to the others.
    replica_timeout: Timeout = 5

    @field_validator("backend")
    @classmethod
    def _only_asyncio(cls, backend: str) -> str:
        if backend != "asyncio":
            raise ValueError("must be asyncio, because DBOS does not run on trio")
        return backend

    # [storage:end]
