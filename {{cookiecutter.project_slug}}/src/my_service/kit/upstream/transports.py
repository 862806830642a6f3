"""Build the httpx transport for each backend, with the same TLS and proxy rules on both."""

import ssl
import urllib.request
from contextlib import suppress
from functools import cache

import httpx

# Below the 5 s after which many servers drop an idle connection, which would race with reuse.
KEEP_ALIVE = 4.0


class TransportSettingError(Exception):
    """A proxy or certificate variable cannot be used."""


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for this URL."""
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    if "://" not in address:
        address = f"http://{address}"
    with suppress(httpx.InvalidURL):
        if address.startswith(("http://", "https://")):
            return httpx.Proxy(address)
    raise TransportSettingError(f"{url.scheme.upper()}_PROXY or ALL_PROXY: not an HTTP proxy's URL")


@cache
def tls_context(*, needed: bool) -> ssl.SSLContext:
    """Verifies against SSL_CERT_FILE, SSL_CERT_DIR or certifi. Reads files: use a thread."""
    # Loading the roots is slow, and plain HTTP has no use for them. A context without any trusts
    # nobody, so it is safe if it is ever used.
    if not needed:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise TransportSettingError(f"SSL_CERT_FILE: {error}") from None


def shared_transport(tls: ssl.SSLContext, proxy: httpx.Proxy | None) -> httpx.AsyncBaseTransport:
    """For asyncio: any number of connections, on aiohttp's parser and pool."""
    from .aiohttp_transport import AiohttpTransport  # Slow to import, and of no use on trio.

    return AiohttpTransport(tls, proxy, KEEP_ALIVE)


def single_transport(tls: ssl.SSLContext, proxy: httpx.Proxy | None) -> httpx.AsyncBaseTransport:
    """For trio: one connection on httpx's own transport."""
    limits = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE)
    return httpx.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=limits)
