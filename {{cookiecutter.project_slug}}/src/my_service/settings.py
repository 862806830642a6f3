"""This service's own settings. Each is read from `APP_<NAME>`, in the environment or in `.env`."""

from pydantic import Field  # example

from .kit import (
    KitSettings,
    NamedUrls,  # example
)


class Settings(KitSettings):
    """Any field of pydantic-settings works. The kit's `Url`, `Key` and `Timeout` check values."""

    # example: start
    # Name to URL. A source is anything that answers `GET URL?q=...` with JSON.
    sources: NamedUrls = Field(default_factory=dict, repr=False)  # [agent]
    # [web only] sources: NamedUrls = Field(min_length=1, repr=False)
    # example: end
