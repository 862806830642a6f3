"""What the standard proxy and certificate variables say."""

import ipaddress
import ssl
import urllib.request
from contextlib import suppress
from functools import cache

import httpx


class TransportSettingError(Exception):
    """A proxy or certificate variable cannot be used."""


class Proxies:
    """HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, as they were when this was made."""

    def __init__(self) -> None:
        self._addresses = urllib.request.getproxies()
        self._exceptions = self._addresses.get("no", "").lower().replace(",", " ").split()

    def choose(self, url: httpx.URL) -> httpx.Proxy | None:
        address = self._addresses.get(url.scheme) or self._addresses.get("all")
        if not address or any(_covers(entry, url) for entry in self._exceptions):
            return None
        if "://" not in address:
            address = f"http://{address}"
        with suppress(httpx.InvalidURL):
            if address.startswith(("http://", "https://")):
                return httpx.Proxy(address)
        variable = f"{url.scheme.upper()}_PROXY or ALL_PROXY"
        raise TransportSettingError(f"{variable}: not an HTTP proxy's URL")


def _covers(entry: str, url: httpx.URL) -> bool:
    """An entry of NO_PROXY is `*`, an address, a network, or a domain with or without a port."""
    scheme, _, entry = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    with suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(url.host) in network
    domain = "." + entry.lstrip("*.")
    return entry == "*" or any(f".{at}".endswith(domain) for at in (url.host, url.netloc.decode()))


@cache
def default_tls() -> ssl.SSLContext:
    """Verifies against SSL_CERT_FILE, SSL_CERT_DIR or certifi. Reads files: use a thread."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise TransportSettingError(f"SSL_CERT_FILE: {error}") from None
