"""An aiohttp connector whose TLS connections pause at the socket, below the decryption.

uvloop keeps reading under a paused TLS transport, and drops all that it has read if the peer
then closes. A large reply with `Connection: close` would lose its end.
"""

import asyncio
from typing import Any

import aiohttp


class _PausingBelow:
    def __init__(self, tls: Any, socket: Any) -> None:
        self.tls = tls
        self.pause_reading, self.resume_reading = socket.pause_reading, socket.resume_reading
        self.is_reading = socket.is_reading

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tls, name)


class Connector(aiohttp.TCPConnector):
    async def _wrap_create_connection(self, *args: Any, **options: Any) -> Any:
        context, name = options.pop("ssl", None), options.pop("server_hostname", None)
        socket, protocol = await super()._wrap_create_connection(*args, **options)
        if not context:
            return socket, protocol
        loop = asyncio.get_running_loop()
        try:
            tls = await loop.start_tls(socket, protocol, context, server_hostname=name)
            return _install(tls, protocol, socket)
        except OSError as error:  # Only this type makes aiohttp try the host's next address.
            raise aiohttp.ClientConnectorError(options["req"].connection_key, error) from error

    async def _start_tls_connection(
        self, underlying_transport: Any, *args: Any, **options: Any
    ) -> Any:
        """For a tunnel through a proxy."""
        below = getattr(underlying_transport, "tls", underlying_transport)
        tls, protocol = await super()._start_tls_connection(below, *args, **options)
        return _install(tls, protocol, underlying_transport)


def _install(tls: Any, protocol: Any, socket: Any) -> Any:
    if tls is None or protocol.transport is None:
        raise ConnectionResetError("the connection closed during the TLS handshake")
    protocol.transport = _PausingBelow(tls, socket)
    return protocol.transport, protocol
