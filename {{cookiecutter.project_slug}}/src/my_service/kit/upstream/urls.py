"""Add a path and a query to an upstream's URL."""

from functools import lru_cache
from urllib.parse import quote, unquote

import httpx


def extend(base: httpx.URL, path: str, query: str = "") -> httpx.URL:
    """`path` is text: a `?` or `#` in it is escaped, and an existing `%XX` is kept."""
    if not (path or query):
        return base
    address, _, own_query = str(base).partition("?")
    if path:
        if ".." in unquote(path).split("/"):
            raise ValueError("a path may not climb out of the upstream's URL")
        escaped = quote(path.lstrip("/"), safe="/%:@!$&'()*+,;=")
        address = f"{address.rstrip('/')}/{escaped}"
    query = "&".join(filter(None, (own_query, query)))
    return httpx.URL(f"{address}?{query}") if query else _parsed(address)


@lru_cache(maxsize=64)
def _parsed(address: str) -> httpx.URL:
    """Without a query, a service tends to call the same few."""
    return httpx.URL(address)
