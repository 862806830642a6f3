"""Say in one line why the service could not start, with no secret in it."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from pydantic import SecretStr

from ..concurrency.unwrap import leaves
from ..upstream.network.environment import TransportSettingError
from .environment import SettingsError
from .settings import KitSettings

_KIT = __name__.rsplit(".", 2)[0]
_PASSWORD = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=password=)\S+")


def describe_failure(failure: BaseException, settings: KitSettings) -> str:
    error = (leaves(failure) or [failure])[0]
    if isinstance(error, SettingsError | TransportSettingError):
        return str(error)
    words = _PASSWORD.sub("***", str(error))
    for secret in _secrets(settings.model_dump()):
        words = words.replace(secret, "***")
    first_line = words.strip().partition("\n")[0]
    where = _last_own_line(error, type(settings).__module__.partition(".")[0])
    return f"cannot start: {where}{type(error).__name__}: {first_line}".removesuffix(": ")


def _last_own_line(error: BaseException, package: str) -> str:
    """The deepest line of the service's own code, which is the one that names the resource."""
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(f"{package}.") and not module.startswith(f"{_KIT}."):
            where = f"{Path(frame.f_code.co_filename).name}, line {line}: "
    return where


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr) and value.get_secret_value():
        yield value.get_secret_value()
    elif isinstance(value, dict | list | tuple | set):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _secrets(each)
