"""Add a path and a query to a URL that has been parsed once."""

from collections.abc import Mapping
from urllib.parse import quote, unquote, urlencode

import httpx


def extend(base: httpx.URL, path: str, params: Mapping[str, str] | None) -> httpx.URL:
    """`path` is text: a `?` or `#` in it is escaped, and an existing `%XX` is kept."""
    # `copy_with` parses the whole URL again, which was a twelfth of a fan-out's CPU.
    parts = base._uri_reference
    if path:
        if ".." in unquote(path).split("/"):
            raise ValueError("a path may not climb out of the upstream's URL")
        escaped = quote(path.lstrip("/"), safe="/%:@!$&'()*+,;=")
        parts = parts._replace(path=f"{parts.path.rstrip('/')}/{escaped}")
    if params:
        query = urlencode(params)
        parts = parts._replace(query=f"{parts.query}&{query}" if parts.query else query)
    url = httpx.URL(base)
    url._uri_reference = parts
    return url
