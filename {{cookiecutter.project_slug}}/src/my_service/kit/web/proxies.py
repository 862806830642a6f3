"""Let the app see a request as its client sent it, before a proxy changed it."""

import re
from collections.abc import Awaitable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DIRECT_HOST = "direct_host"
"""Set in the scope to the Host header that X-Forwarded-Host has replaced."""
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", re.ASCII)


@dataclass
class BehindProxy:
    app: ASGIApp
    trusted: Collection[IPv4Network | IPv6Network]
    root_path: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.trusted and self._trusts(_address_in((scope.get("client") or [""])[0])):
            self._believe_headers(scope)
        if self.root_path:
            self._add_prefix(scope)

        def send_keeping_https(message: Message) -> Awaitable[None]:
            if 300 <= message.get("status", 0) < 400 and scope["scheme"] == "http":
                _make_relative(MutableHeaders(scope=message), Headers(scope=scope).get("host"))
            return send(message)

        await self.app(scope, receive, send_keeping_https)

    def _trusts(self, address: IPv4Address | IPv6Address | None) -> bool:
        return address is not None and any(address in network for network in self.trusted)

    def _believe_headers(self, scope: Scope) -> None:
        headers = MutableHeaders(scope=scope)
        # Each proxy adds its own client at the end. The first one that we do not trust is the real
        # client, and whatever comes before it may have been made up. If every address is trusted,
        # so would a made-up one be, and only the last one counts.
        trusts_all = any(network.prefixlen == 0 for network in self.trusted)
        for hop in reversed(_values(headers, "x-forwarded-for")):
            if address := _address_in(hop):
                scope["client"] = (str(address), 0)
            if trusts_all or not self._trusts(address):
                break
        if {"https", "wss"} & {each.lower() for each in _values(headers, "x-forwarded-proto")}:
            scope["scheme"] = "https" if scope["type"] == "http" else "wss"
        if _HOST.fullmatch(host := _values(headers, "x-forwarded-host")[-1]):
            scope[DIRECT_HOST], headers["host"] = headers.get("host", ""), host

    def _add_prefix(self, scope: Scope) -> None:
        """ASGI's path includes the prefix, whether or not the proxy has removed it."""
        scope["root_path"] = self.root_path
        if not f"{scope['path']}/".startswith(f"{self.root_path}/"):
            scope["path"] = self.root_path + scope["path"]
            scope["raw_path"] = quote(self.root_path).encode() + (scope.get("raw_path") or b"")


def _values(headers: Headers, name: str) -> list[str]:
    return [each.strip() for each in ",".join(headers.getlist(name)).split(",")]


@lru_cache(maxsize=256)
def _address_in(text: str) -> IPv4Address | IPv6Address | None:
    """Some proxies add a port."""
    for candidate in (text, text.rpartition(":")[0].strip("[]")):
        with suppress(ValueError):
            address = ip_address(candidate)
            return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
    return None


def _make_relative(headers: MutableHeaders, host: str | None) -> None:
    """The client may have used https, to a proxy that we were not told to trust.

    A redirect to our own `http://` address would then drop it to plain HTTP. A relative one keeps
    whatever scheme and host the client used.
    """
    location, own = headers.get("location", ""), f"http://{host}/"
    # A browser reads `//name` and `/\\name` as another host.
    if location.startswith(own) and not location[len(own) :].startswith(("/", "\\", "\t")):
        headers["location"] = location[len(own) - 1 :]
