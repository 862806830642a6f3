"""Read the `mcpServers` file that desktop clients and editors use."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from ...environment import SettingsError, read_text
from ...settings import Timeout, Url, parse_json


class ServerConfig(BaseModel, hide_input_in_errors=True):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str | None = Field(None, min_length=1)
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: Url | None = None
    headers: dict[str, str] = {}
    disabled: bool = False
    # Not `timeout`: other clients read that as seconds or as milliseconds.
    call_timeout: Timeout | None = Field(None, alias="callTimeoutSeconds")

    @model_validator(mode="after")
    def one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("needs either `command` or `url`")
        return self


class _File(BaseModel):
    servers: dict[str, ServerConfig] = Field(alias="mcpServers")


def read_config(path: Path) -> dict[str, ServerConfig]:
    try:
        servers = _File.model_validate(parse_json(read_text(path))).servers
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "top level"
        raise SettingsError(f"APP_MCP_CONFIG: {where}: {fault['msg']}") from None
    except ValueError as error:
        raise SettingsError(f"APP_MCP_CONFIG: {error}") from None
    return {name: server for name, server in servers.items() if not server.disabled}
