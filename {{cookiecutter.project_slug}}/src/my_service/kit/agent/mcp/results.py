"""Put all that an MCP result or error holds into words for the model."""

from base64 import b64decode
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from mcp import MCPError, types
from pydantic_core import from_json, to_json

from ...upstream.errors import secrets_in
from .config import ServerConfig


def describe_result(result: types.CallToolResult) -> str:
    texts = [_describe(part) for part in result.content]
    data = result.structured_content
    if data is not None and not _says_the_same(texts, data):
        texts.append(to_json(data).decode())
    return "\n".join(texts)


def _describe(part: types.ContentBlock) -> str:
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.ResourceLink):
        return part.model_dump_json(exclude_none=True, by_alias=True)
    if not isinstance(part, types.EmbeddedResource):
        return f"[{part.type} of type {part.mime_type}, which a tool's result cannot show]"
    resource = part.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[{resource.uri}]\n{resource.text}"
    with suppress(ValueError):
        return f"[{resource.uri}]\n{b64decode(resource.blob).decode()}"
    return f"[{resource.uri}, of type {resource.mime_type}, which is not text]"


def _says_the_same(texts: list[str], data: Any) -> bool:
    """Most servers repeat their data as text. Python's wraps what is not an object in `result`."""
    parsed = []
    for text in texts:
        with suppress(ValueError):
            parsed.append(from_json(text))
    said = [*texts, *parsed, texts, parsed] if texts else []
    return data in said or data in [{"result": each} for each in said]


def describe_error(error: MCPError, config: ServerConfig) -> str:
    words = f"{error.message} (code {error.code})"
    if error.data is not None:
        words += f" {to_json(error.data, fallback=str).decode()}"
    # A transport's words may hold the URL, and a server's may echo its credentials.
    url = urlsplit(config.url or "")
    secrets = [config.url or "", url.query, url.password or ""]
    for secret in secrets_in([*secrets, *config.headers.values(), *config.env.values()]):
        if len(secret) > 6:  # Anything shorter is an ordinary word, such as `Bearer` or `true`.
            words = words.replace(secret, "***")
    return words
