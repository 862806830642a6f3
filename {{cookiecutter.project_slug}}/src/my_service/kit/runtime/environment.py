"""Read the settings from the environment and `.env`, and say in one line what is wrong."""

import difflib
import io
import json
import logging
import os
import re
import traceback
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import pydantic_settings
from dotenv.parser import parse_stream
from pydantic import AliasChoices, ValidationError

from ..web.access import is_loopback
from .references import expand
from .settings import KitSettings

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=KitSettings)

_KEYS = ("APP_API_KEYS", "APP_CALLERS")
_PREFIX = "APP_"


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
    """Return every APP_* variable, under its upper-case name. The environment wins over the file.

    The file's other names go into the environment, so that HTTPS_PROXY and OTEL_* work from it.
    """
    given: dict[str, str] = {}
    for name, value in [*_read_dotenv(dotenv).items(), *os.environ.items()]:
        if name.upper() in _KEYS and given.get(name.upper()) and not value:
            raise SettingsError(f"an empty {name} would switch off the keys in {dotenv}")
        if name.upper().startswith(_PREFIX):
            given[name.upper()] = value
        elif name not in os.environ:
            _export(name, value)
    if os.environ.get("PORT", "").isdecimal():  # As Cloud Run, Heroku and others set it.
        given["APP_PORT"] = given.get("APP_PORT") or os.environ["PORT"]
    return {name: value for name, value in given.items() if value}


def _export(name: str, value: str) -> None:
    """Set the variable to the value's UTF-8 bytes. The locale may be unable to encode it."""
    os.environ[name] = os.fsdecode(value.encode(errors="surrogateescape"))


def as_variables(settings: Mapping[str, object]) -> dict[str, str]:
    """`{"port": 1}` as `{"APP_PORT": "1"}`. None becomes empty, which means the default."""

    def text(value: object) -> str:
        if isinstance(value, dict | list):
            return json.dumps(value)
        return "" if value is None else str(value)

    return {f"{_PREFIX}{name.upper()}": text(value) for name, value in settings.items()}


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
        if entry.key.upper() in _KEYS and meant_to_be_set and not value:
            raise SettingsError(f"{where}: {entry.key} comes out empty, which would mean no keys")
        values[entry.key] = value
    return values


def load_settings(kind: type[Settings], given: Mapping[str, str]) -> Settings:
    """Build the settings from these variables in place of the environment's own APP_* ones."""
    _report_unknown(kind, given)
    try:
        with _only_these_variables(given):
            settings = kind()  # type: ignore[call-arg]
    except ValidationError as error:
        raise SettingsError(_describe(kind, error)) from None
    except pydantic_settings.SettingsError as error:  # A list or dict that is not JSON.
        field = re.search(r'field "(\w+)"', str(error))
        if field is None:
            raise SettingsError(str(error)) from None
        reason = f"not valid JSON ({error.__cause__})"
        raise SettingsError(f"{_variables_of(kind, field[1])[0]}: {reason}") from None
    except Exception as error:  # A bug in a validator. Its text may quote a value.
        [*_, frame] = traceback.extract_tb(error.__traceback__)
        where = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise SettingsError(f"{where}: a validator raised {type(error).__name__}") from None
    _check_together(settings)
    return settings


@contextmanager
def _only_these_variables(given: Mapping[str, str]) -> Iterator[None]:
    """pydantic-settings parses lists, nested models and aliases only from the real environment.

    The file's APP_* values are there for this block alone, so that no child process inherits them.
    """
    before = {name: value for name, value in os.environ.items() if name.upper().startswith(_PREFIX)}
    for name in before:
        del os.environ[name]
    try:
        for name, value in given.items():
            _export(name, value)
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(before)


def _variables_of(kind: type[KitSettings], name: str) -> list[str]:
    """The variables that set this field. `name` may also be an alias, as in pydantic's errors."""
    field = kind.model_fields.get(name)
    if field is None:
        return [name.upper()]
    alias = field.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [each.upper() for each in aliases if isinstance(each, str)] or [_PREFIX + name.upper()]


def _describe(kind: type[KitSettings], error: ValidationError) -> str:
    def where(location: tuple[int | str, ...]) -> list[str]:
        """The variable and the place in it. Empty for a validator of the whole settings."""
        names = [str(part) for part in location]
        return [_variables_of(kind, names[0])[0], *names[1:]] if names else []

    faults = error.errors()
    if missing := [": ".join(where(each["loc"])) for each in faults if each["type"] == "missing"]:
        return f"{' and '.join(missing)} must be set"
    return ": ".join([*where(faults[0]["loc"]), faults[0]["msg"].removeprefix("Value error, ")])


def _report_unknown(kind: type[KitSettings], given: Mapping[str, str]) -> None:
    variables = (each for name in kind.model_fields for each in _variables_of(kind, name))
    known = [each.removeprefix(_PREFIX) for each in variables if each.startswith(_PREFIX)]
    delimiter = kind.model_config.get("env_nested_delimiter")
    nested = tuple(each + delimiter for each in known) if delimiter else ()
    for variable in given:
        name = variable.removeprefix(_PREFIX)
        if name in known or name.startswith(nested):
            continue
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.81):
            raise SettingsError(f"{variable} is not a setting: did you mean {_PREFIX}{close[0]}?")
        # Not an error: hosting platforms set names such as APP_ENV for their own use.
        log.warning("%s is not a setting, and has no effect", variable)


def _check_together(settings: KitSettings) -> None:
    if settings.auth == "none" and settings.has_keys:
        raise SettingsError("APP_AUTH=none contradicts APP_API_KEYS and APP_CALLERS: choose one")
    if not (settings.has_keys or settings.auth or is_loopback(settings.host)):
        raise SettingsError(
            "APP_HOST is not a loopback address: set APP_API_KEYS, or APP_AUTH=none if a gateway "
            "checks callers"
        )
    # [agent:start]
    about_a_fallback = [name for name in settings.model_fields_set if "fallback_model" in name]
    if about_a_fallback and not settings.fallback_model_name:
        raise SettingsError(f"APP_{about_a_fallback[0].upper()} needs APP_FALLBACK_MODEL_NAME")
    # [agent:end]
    if settings.backend == "trio":
        require_extra("trio", "APP_BACKEND")


def require_extra(extra: str, setting: str, module: str | None = None) -> None:
    try:
        found = find_spec(module or extra)
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise SettingsError(f"{setting} needs the `{extra}` extra: pip install '.[{extra}]'")
