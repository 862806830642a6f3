"""Open a TCP connection to a name, so that a lookup that hangs holds up only its own callers.

The event loop looks names up in a few shared threads, which cannot be cancelled. Two names that
hang would stall the lookups of every other upstream, and then the process's exit.
"""

import ipaddress
import socket
import threading
from contextlib import suppress
from itertools import chain, zip_longest

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from .tcp import TcpStream

# An address that stays silent gets this head start before the next one is tried too (RFC 8305).
_HEAD_START = 0.25


class Dialer:
    def __init__(self) -> None:
        self._lookups: dict[str, _Lookup] = {}

    async def connect(self, host: str, port: int) -> TcpStream:
        """Raises `OSError` if the name is unknown, or none of its addresses answers."""
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return await _connect_to_any(await self._look_up(host), port)
        return await _connect_to_any([host], port)

    async def _look_up(self, host: str) -> list[str]:
        if host not in self._lookups:
            self._lookups[host] = _Lookup(host, self._lookups)
        lookup = self._lookups[host]
        await lookup.ended.wait()
        if not lookup.addresses:
            raise OSError(lookup.failure)
        return lookup.addresses


class _Lookup:
    """One name, in a daemon thread of its own. All who ask for it meanwhile share the answer."""

    def __init__(self, host: str, under_way: dict[str, "_Lookup"]) -> None:
        self._host, self._under_way = host, under_way
        self.ended, self.failure = anyio.Event(), ""
        self.addresses: list[str] = []
        threading.Thread(target=self._run, args=[current_token()], daemon=True).start()

    def _run(self, loop: EventLoopToken) -> None:
        try:
            found = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            self.addresses = _alternating([(entry[0], str(entry[4][0])) for entry in found])
        except (OSError, UnicodeError) as error:
            self.failure = f"cannot look up {self._host}: {error}"
        finally:
            with suppress(RuntimeError):  # The event loop has ended.
                anyio.from_thread.run_sync(self._end, token=loop)

    def _end(self) -> None:
        del self._under_way[self._host]
        self.ended.set()


def _alternating(found: list[tuple[socket.AddressFamily, str]]) -> list[str]:
    """IPv6 and IPv4 in turn, so that a broken route for one kind costs only one head start."""
    by_family: dict[socket.AddressFamily, list[str]] = {}
    for family, address in found:
        by_family.setdefault(family, []).append(address)
    return [address for address in chain(*zip_longest(*by_family.values())) if address]


async def _connect_to_any(addresses: list[str], port: int) -> TcpStream:
    connected: list[TcpStream] = []
    failures: list[str] = []

    async def connect(address: str, failed: anyio.Event) -> None:
        try:
            connected.append(await TcpStream.connect(address, port))
            group.cancel_scope.cancel()
        except OSError as error:
            failures.append(f"{address}: {error}")
            failed.set()

    try:
        async with anyio.create_task_group() as group:
            for address in addresses:
                failed = anyio.Event()
                group.start_soon(connect, address, failed)
                with anyio.move_on_after(_HEAD_START):
                    await failed.wait()
        if not connected:
            raise OSError("; ".join(failures))
        return connected.pop()
    finally:
        for surplus in connected:
            await surplus.aclose()
