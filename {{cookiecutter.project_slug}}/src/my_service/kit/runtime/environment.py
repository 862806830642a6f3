"""Read the settings from the environment and `.env`, and say in one line what is wrong."""

import difflib
import io
import logging
import os
from collections import ChainMap
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream
from pydantic import ValidationError

from ..web.access import is_loopback
from .references import expand
from .settings import REQUIRED, Settings

log = logging.getLogger(__name__)

_KNOWN = [f"APP_{name.upper()}" for name in Settings.model_fields]


class SettingsError(Exception):
    """One line that names the setting. It never holds the value, which may be a secret."""


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None


def read_environment(dotenv: Path = Path(".env")) -> dict[str, str]:
    """Return each setting that is given, by its field's name. The environment wins over the file.

    The file's other names go into the environment, so that HTTPS_PROXY and OTEL_* work from it.
    """
    given: dict[str, str] = {}
    for name, value in [*_read_dotenv(dotenv).items(), *os.environ.items()]:
        if name.upper() == "APP_API_KEYS" and given.get("api_keys") and not value:
            raise SettingsError(f"an empty APP_API_KEYS would switch off the keys in {dotenv}")
        if name.upper() in _KNOWN:
            given[name[4:].lower()] = value
        elif name.upper().startswith("APP_"):
            _report_unknown(name)
        elif name not in os.environ:
            os.environ[name] = os.fsdecode(value.encode(errors="surrogateescape"))
    return {name: value for name, value in given.items() if value}


def _read_dotenv(path: Path) -> dict[str, str]:
    values: dict[str, str] = {}
    # Not `is_file`: a pipe from a password manager is read, and a broken link is an error.
    for entry in parse_stream(io.StringIO(read_text(path) if os.path.lexists(path) else "")):
        blank_lines = entry.original.string.removesuffix(entry.original.string.lstrip())
        line = entry.original.line + blank_lines.count("\n")
        where = f"{path}, line {line}"
        # python-dotenv's own loader would skip a bad line, and with it perhaps the API keys.
        if entry.error or (entry.key and entry.value is None):
            raise SettingsError(f"{where}: expected NAME=value, with quotes closed")
        if not entry.key:
            continue
        if os.environ.get(entry.key):  # The line loses anyway, so its references need not be set.
            continue
        try:
            value = expand(entry.value or "", ChainMap(os.environ, values))
        except ValueError as error:
            raise SettingsError(f"{where}: {entry.key}: {error}") from None
        meant_to_be_set = entry.value or values.get(entry.key)
        if entry.key.upper() == "APP_API_KEYS" and meant_to_be_set and not value:
            raise SettingsError(f"{where}: APP_API_KEYS comes out empty, which would mean no keys")
        values[entry.key] = value
    return values


def load_settings(given: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        name, *inside = map(str, fault["loc"])
        reason = fault["msg"].removeprefix("Value error, ")
        raise SettingsError(": ".join([f"APP_{name.upper()}", *inside, reason])) from None
    _check_together(settings)
    return settings


def _report_unknown(name: str) -> None:
    suffixes = [known[4:] for known in _KNOWN]
    if close := difflib.get_close_matches(name[4:].upper(), suffixes, n=1, cutoff=0.81):
        raise SettingsError(f"{name} is not a setting: did you mean APP_{close[0]}?")
    # Not an error: hosting platforms set names such as APP_ENV for their own use.
    log.warning("%s is not a setting, and has no effect", name)


def _check_together(settings: Settings) -> None:
    if missing := [f"APP_{name.upper()}" for name in REQUIRED if not getattr(settings, name)]:
        raise SettingsError(f"{' and '.join(missing)} must be set (`demo` needs no settings)")
    if settings.auth == "none" and settings.api_keys:
        raise SettingsError("APP_AUTH=none contradicts APP_API_KEYS: set only one")
    if not (settings.api_keys or settings.auth == "none" or is_loopback(settings.host)):
        raise SettingsError(
            "APP_HOST is not a loopback address: set APP_API_KEYS, or APP_AUTH=none if a gateway "
            "checks callers"
        )
    if settings.backend == "trio":
        require_extra("trio", "APP_BACKEND")


def require_extra(extra: str, setting: str, module: str | None = None) -> None:
    try:
        found = find_spec(module or extra)
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise SettingsError(f"{setting} needs the `{extra}` extra: pip install '.[{extra}]'")
