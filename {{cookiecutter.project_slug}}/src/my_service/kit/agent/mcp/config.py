"""Read the `mcpServers` file that desktop clients and editors use."""

import logging
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import json5
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from ...runtime.environment import SettingsError, read_text
from ...runtime.references import expand
from ...runtime.settings import Timeout, Url

log = logging.getLogger(__name__)

_ABOUT_THE_NETWORK = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE",
    re.IGNORECASE,
)


def _expand(value: object) -> object:
    """VS Code allows a number in `env`, and has two variables of its own."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    editors = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~")}
    return expand(value, {**editors, **os.environ}) if isinstance(value, str) else value


_Expanded = BeforeValidator(_expand)
Text = Annotated[str, _Expanded]


class _Section(BaseModel, extra="forbid", hide_input_in_errors=True):
    """An unknown key is an error, because it may be another client's way to forbid a tool."""

    harmless: ClassVar[tuple[str, ...]]
    """Keys that other clients write, and that forbid nothing."""

    @model_validator(mode="before")
    @classmethod
    def _set_aside_harmless_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given.keys() & cls.harmless:
            log.warning("APP_MCP_CONFIG: `%s` has no effect here", key)
        return {key: value for key, value in given.items() if key not in cls.harmless}


class ServerConfig(_Section):
    # Other clients read `timeout` as seconds or as milliseconds, so ours has another name.
    harmless = (
        *("alwaysAllow", "autoApprove", "description", "icon", "name", "timeout", "trust"),
        *("dev", "gallery", "version"),
    )

    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: Text | None = Field(None, min_length=1)
    args: list[Text] = Field(default_factory=list)
    env: dict[str, Text] = Field(default_factory=dict)
    cwd: Text | None = None
    url: Annotated[Url, _Expanded] | None = Field(
        None, validation_alias=AliasChoices("url", "httpUrl", "serverUrl")
    )
    headers: dict[str, Text] = Field(default_factory=dict)
    disabled: bool = False
    enabled: bool = True
    include_tools: list[str] | None = Field(None, alias="includeTools")
    exclude_tools: list[str] = Field(default_factory=list, alias="excludeTools")
    disabled_tools: list[str] = Field(default_factory=list, alias="disabledTools")
    needs_approval: bool | list[str] = Field(False, alias="needsApproval")
    call_timeout: Timeout | None = Field(None, alias="callTimeoutSeconds")

    @model_validator(mode="after")
    def one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("needs either `command` or `url`")
        return self

    def environment(self) -> dict[str, str]:
        """A server gets none of our secrets. To download itself, it needs our proxy settings."""
        names = filter(_ABOUT_THE_NETWORK.fullmatch, os.environ)
        return {name: os.environ[name] for name in names} | self.env

    def allows(self, names: list[str]) -> bool:
        """Whether the tool that goes by these names may be used. Exclusion wins."""
        if _matching([*self.exclude_tools, *self.disabled_tools], names):
            return False
        return self.include_tools is None or bool(_matching(self.include_tools, names))

    def must_ask(self, names: list[str], every_name: list[str]) -> bool:
        """A pattern that matches no tool may be a typo for any of them, so it marks them all."""
        if isinstance(marked := self.needs_approval, bool):
            return marked
        return bool(_matching(marked, names)) or _matching(marked, every_name) != set(marked)

    def unused_patterns(self, names: list[str]) -> set[str]:
        patterns = [*self.exclude_tools, *self.disabled_tools, *(self.include_tools or ())]
        patterns += self.needs_approval if isinstance(self.needs_approval, list) else []
        return set(patterns) - _matching(patterns, names)


def _matching(patterns: list[str], names: list[str]) -> set[str]:
    return {pattern for pattern in patterns for name in names if fnmatchcase(name, pattern)}


def _none_if_off(entry: object) -> object:
    """An entry that is switched off is not read, so it may refer to variables that are unset."""
    off = isinstance(entry, dict) and (
        entry.get("disabled") is True or entry.get("enabled") is False
    )
    return None if off else entry


class _File(_Section):
    harmless = ("$schema", "globalShortcut", "inputs", "preferences")

    servers: dict[str, Annotated[ServerConfig | None, BeforeValidator(_none_if_off)]] = Field(
        validation_alias=AliasChoices("mcpServers", "servers")  # The second is VS Code's.
    )


def read_config(path: Path) -> dict[str, ServerConfig]:
    """The servers that are switched on. Raises `SettingsError`."""
    try:
        servers = _File.model_validate(
            json5.loads(read_text(path), allow_duplicate_keys=False)
        ).servers
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "top level"
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            reason = "an unknown key. Remove it: ignoring it might allow what it forbids"
        raise SettingsError(f"APP_MCP_CONFIG: {where}: {reason}") from None
    except ValueError as error:
        where = str(error).replace("<string>:", "line ")
        raise SettingsError(f"APP_MCP_CONFIG: not valid JSON: {where}") from None
    return {
        name: each for name, each in servers.items() if each and each.enabled and not each.disabled
    }
