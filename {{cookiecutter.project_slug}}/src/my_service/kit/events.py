"""One item of a stream, before any wire format."""

from typing import Any, NamedTuple


class Event(NamedTuple):
    """What a producer passes to `emit`. `name` must be one line of text."""

    name: str
    data: Any
    """Anything that pydantic can turn into JSON."""
