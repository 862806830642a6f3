"""A model and sources that cost little enough to share a core with the load generator.

The user's message is the work order: "<tokens> <seconds between tokens> <tool calls> <tool>".
"""

import asyncio
import json
import re
import ssl
import sys
from functools import cache
from typing import Any

import httptools
import uvloop

SOURCE_DELAY = 0.02
RESULT = {"hits": [{"title": f"Result {n}", "score": 0.5, "text": "lorem " * 10} for n in range(3)]}

_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_BODY = json.dumps(RESULT).encode()
_FOUND = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
    len(_BODY),
    _BODY,
)
_ORDER = re.compile(rb"order: (\d+) ([\d.]+) (\d+) (\w+)")


def token(number: int) -> str:
    return f" word{number}"


def _piece(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _chunk(**fields: object) -> bytes:
    envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return _piece(b"data: %b\n\n" % json.dumps(envelope | fields).encode())


def _delta(finish_reason: str | None = None, **delta: object) -> bytes:
    return _chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


@cache
def _ending(reason: str) -> bytes:
    usage = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
    last = _chunk(choices=[], usage=usage) + _piece(b"data: [DONE]\n\n") + _piece(b"")
    return _delta(reason) + last


@cache
def _tokens(count: int) -> list[bytes]:
    return [_delta(content=token(number)) for number in range(count)]


@cache
def _tool_calls(count: int, name: str) -> bytes:
    deltas = b""
    for index in range(count):
        function = {
            "name": name,
            "arguments": json.dumps({"source": f"s{index}", "query": "q"}),
        }
        call = {"index": index, "id": f"call_{index}", "type": "function", "function": function}
        deltas += _delta(tool_calls=[call])
    return deltas + _ending("tool_calls")


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._body = transport, bytearray()
        self._parser = httptools.HttpRequestParser(self)
        self._later = asyncio.get_running_loop().call_later

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        body, self._body = self._body, bytearray()
        order = _ORDER.match(body, max(0, body.rfind(b"order: ")))
        if order is None:
            self._later(SOURCE_DELAY, self._write, _FOUND)
            return
        count, pause, tools = int(order[1]), float(order[2]), int(order[3])
        self._write(_STREAM + _delta(role="assistant"))
        # No answer without every tool's result.
        if tools and body.count(b"Result 0", order.end()) < tools:
            self._write(_tool_calls(tools, order[4].decode()))
        elif pause:
            self._trickle(_tokens(count), 0, pause)
        else:
            self._write(b"".join(_tokens(count)) + _ending("stop"))

    def _trickle(self, tokens: list[bytes], position: int, pause: float) -> None:
        if position == len(tokens):
            self._write(_ending("stop"))
        elif self._write(tokens[position]):
            self._later(pause, self._trickle, tokens, position + 1, pause)

    def _write(self, data: bytes) -> bool:
        if still_open := not self._transport.is_closing():
            self._transport.write(data)
        return still_open


async def serve(port: int, tls_port: int, certificate: str) -> None:
    loop, tls = asyncio.get_running_loop(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    await loop.create_server(Connection, "127.0.0.1", tls_port, backlog=4096, ssl=tls)
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
