"""A loopback HTTP server whose replies are scripts.

It runs on plain threads, so it shares no event loop, and no bug, with the service that calls it.
"""

import json
import socket
import socketserver
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit


class HungUp(Exception):
    """Ends a script: one side has closed the connection."""


class Call:
    """One request, and the means to answer it well or badly."""

    def __init__(self, handler: BaseHTTPRequestHandler) -> None:
        url = urlsplit(handler.path)
        self.method = handler.command
        self.target, self.path, self.query = handler.path, url.path, dict(parse_qsl(url.query))
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        self.header_lines = handler.headers.items()
        """As they were sent: in order, and with any repeats."""
        if "transfer-encoding" in self.headers:
            self.body = b"".join(_chunks(handler))
        else:
            self.body = handler.rfile.read(size := int(self.headers.get("content-length", 0)))
            if len(self.body) < size:
                raise HungUp
        self.began = time.monotonic()
        self.hung_up = threading.Event()
        """Set when the caller closes the connection before the reply is complete."""
        self.bytes_sent = 0
        self.connection: socket.socket = handler.connection

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    def reply(self, value: object, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_raw(self._head(status, {"content-length": str(len(body)), **headers}) + body)

    def start(self, headers: Mapping[str, str] = {}) -> None:
        """Begin a chunked 200 reply. Follow it with `write` and `end`."""
        self.send_raw(self._head(200, {"transfer-encoding": "chunked", **headers}))

    def write(self, data: bytes) -> None:
        self.send_raw(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self) -> None:
        self.write(b"")

    def send_raw(self, data: bytes) -> None:
        try:
            self.connection.sendall(data)
        except OSError:
            self.hung_up.set()
            raise HungUp from None
        self.bytes_sent += len(data)

    def pause(self, seconds: float | None) -> None:
        """Wait, but notice at once if the caller hangs up."""
        self.connection.settimeout(seconds)
        try:
            self.connection.recv(1)
        except (TimeoutError, BlockingIOError):
            self.connection.settimeout(None)
            return
        except OSError:
            pass
        self.hung_up.set()
        raise HungUp

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.pause(0.005)

    def hang(self) -> None:
        self.pause(None)

    def drip(self) -> None:
        self.start()
        while True:
            self.write(b" ")
            self.pause(0.05)

    def cut(self) -> None:
        raise HungUp

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        fields = {"content-type": "application/json", **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()


def _chunks(handler: BaseHTTPRequestHandler) -> Iterator[bytes]:
    while line := handler.rfile.readline():
        size = int(line, 16)
        yield handler.rfile.read(size + 2)[:size]
        if size == 0:
            return
    raise HungUp


Script = Callable[[Call], object]


class PracticeUpstream(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4096
    ports: ClassVar[set[int]] = set()
    """Of those that are running in this process."""

    def __init__(self, scripts: Mapping[str, Script], tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.scripts = dict(scripts)
        """Path to script. Change it at any time."""
        self.calls: deque[Call] = deque(maxlen=10_000)

    def calls_to(self, path: str) -> list[Call]:
        return [call for call in self.calls.copy() if call.path == path]

    @contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        self.ports.add(self.server_address[1])
        with self:
            try:
                yield
            finally:
                self.ports.discard(self.server_address[1])
                self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: PracticeUpstream

    def handle(self) -> None:
        with suppress(HungUp, OSError):
            super().handle()

    def do_GET(self) -> None:
        call = Call(self)
        self.server.calls.append(call)
        self.server.scripts.get(call.path, lambda call: call.reply({}, 404))(call)

    do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = do_GET
