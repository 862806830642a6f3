"""Who may start work. It is decided from the headers, before any of the body is kept."""

import hashlib
import ipaddress
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from fastapi import Depends
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import Scope

from ..problems import Problem
from .exchange import VISIT
from .proxies import DIRECT_HOST
from .rules import route_path

Identify = Callable[[HTTPConnection], Awaitable[str]]


async def get_caller(connection: HTTPConnection) -> str:
    """What `identify` returned. It is empty on a public route, and when nobody is checked."""
    return str(connection.scope[VISIT].caller)


Caller = Annotated[str, Depends(get_caller)]


@dataclass(frozen=True)
class Access:
    """Every path goes through `identify` unless it is public, so a new route is born closed."""

    identify: Identify
    any_host: bool = False
    public: Collection[str] = ()
    """Each is a path, for any method, or such as "GET /docs", which covers HEAD too."""
    origins: Collection[str] = ()

    async def check(self, scope: Scope, *, public: bool) -> str:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if not self.any_host and not _is_local(scope, headers):
            detail = "without APP_API_KEYS, only loopback addresses and names are served"
            raise Problem(403, "forbidden", detail)
        path, method = route_path(scope), scope.get("method", "").replace("HEAD", "GET")
        public = public or path in self.public or f"{method} {path}" in self.public
        # Browsers apply no CORS to a WebSocket, so any page could read what it says.
        if scope["type"] == "websocket":
            self._check_site(scope, headers)
        if public:
            return ""
        caller = await self.identify(HTTPConnection(scope))
        if not isinstance(caller, str):  # A forgotten `raise` must not let everybody in.
            raise TypeError(f"identify must return a string or raise, not {type(caller).__name__}")
        if scope["type"] == "http" and not _is_deliberate(scope, headers):
            self._check_site(scope, headers)
        return caller

    def _check_site(self, scope: Scope, headers: Mapping[bytes, bytes]) -> None:
        """Another site's page can make a browser send requests, with its cookies and network."""
        origin = headers.get(b"origin", b"").decode("latin-1")
        any_will_do = "*" in self.origins and b"cookie" not in headers
        if not _is_cross_site(headers) or origin in self.origins or any_will_do:
            return
        if origin and (cors := scope[VISIT].cors) is not None:
            kind, arguments, options = cors
            own: CORSMiddleware = kind(None, *arguments, **options)
            if own.is_allowed_origin(origin):
                return
        detail = "requests from another site's page are refused, unless it is in APP_CORS_ORIGINS"
        raise Problem(403, "forbidden", detail)


def key_id(key: str) -> str:
    """Who a key is, unless it is listed under a name."""
    return hashlib.sha256(key.encode()).hexdigest()


class Keys:
    def __init__(self, keys: Iterable[str], named: Mapping[str, Iterable[str]] = {}) -> None:
        # Look up digests and not keys, so that the time taken reveals nothing about any key.
        self._callers = {each: each for each in map(key_id, keys)}
        self._callers |= {key_id(key): name for name, own in named.items() for key in own}

    def caller(self, authorization: str) -> str:
        """Return the name or the id of the bearer key in this header, or raise a 401."""
        scheme, _, key = authorization.partition(" ")
        caller = self._callers.get(key_id(key.strip()))
        if caller is None or scheme.lower() != "bearer":
            challenge = {"www-authenticate": "Bearer"}
            raise Problem(401, "unauthorized", "a valid bearer key is required", challenge)
        return caller


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether a host name or address, with or without a port, can only mean this machine."""
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_local(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    host = headers.get(b"host", b"").decode("latin-1")
    address, port = scope.get("server") or ("", None)
    if address == host.partition(":")[0] and address and not _is_an_ip_address(address):
        return True  # A test client, in this process. A real socket's address is never a name.
    if port is not None and not is_loopback(address):  # As with `uvicorn --host 0.0.0.0`.
        return False
    # A web page can point its own DNS name at 127.0.0.1, but it cannot fake the Host header.
    return is_loopback(host) and is_loopback(scope.get(DIRECT_HOST, host))


def _is_an_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _is_deliberate(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    """A browser never adds a bearer token by itself, and a link or a redirect only reads."""
    if headers.get(b"authorization", b"")[:7].lower() == b"bearer ":
        return True
    opens_a_page = headers.get(b"sec-fetch-dest", b"document") == b"document"
    navigates = headers.get(b"sec-fetch-mode") == b"navigate"
    return navigates and opens_a_page and scope["method"] in ("GET", "HEAD")


def _is_cross_site(headers: Mapping[bytes, bytes]) -> bool:
    if (site := headers.get(b"sec-fetch-site")) is not None:
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")
