"""Who may start work. It is decided from the headers, before any of the body is kept."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from starlette.types import Scope

from ..problems import Problem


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


def route_path(scope: Scope) -> str:
    """The path as the app's routes see it, without a prefix such as `uvicorn --root-path`."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if prefix and path.startswith(f"{prefix}/") else path


class Access:
    """With keys, every path needs one unless it is `public`, so a new route is born closed."""

    def __init__(
        self, *, keys: Iterable[str] = (), any_host: bool = False, public: Collection[str] = ()
    ) -> None:
        # Compare digests and not keys, so that the time taken does not reveal a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._any_host = any_host or bool(self._digests)
        self._public = frozenset(public)

    def check(self, scope: Scope, headers: Mapping[bytes, bytes]) -> str:
        """Return a stable id for the caller's key (empty without one), or raise `Problem`."""
        if not self._any_host and not _is_local(scope, headers):
            detail = "without APP_API_KEYS, only loopback addresses and names are served"
            raise Problem(403, "forbidden", detail)
        if route_path(scope) in self._public:
            return ""
        if self._digests:
            return self._identify(headers.get(b"authorization", b""))
        if _is_cross_site(headers):
            raise Problem(403, "forbidden", "requests from another site's page are refused")
        return ""

    def _identify(self, authorization: bytes) -> str:
        scheme, _, key = authorization.partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        if not matches or scheme.lower() != b"bearer":
            challenge = {"www-authenticate": "Bearer"}
            raise Problem(401, "unauthorized", "a valid bearer key is required", challenge)
        return digest.hex()


def _is_local(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    host = headers.get(b"host", b"").decode("latin-1")
    address, port = scope.get("server") or ("", None)
    if address == host.partition(":")[0] and address and not _is_an_ip_address(address):
        return True  # A test client, in this process. A real socket's address is never a name.
    if port is not None and not is_loopback(address):  # As with `uvicorn --host 0.0.0.0`.
        return False
    # A web page can point its own DNS name at 127.0.0.1, but it cannot fake the Host header.
    return is_loopback(host)


def _is_an_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _is_cross_site(headers: Mapping[bytes, bytes]) -> bool:
    if (site := headers.get(b"sec-fetch-site")) is not None:
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")
