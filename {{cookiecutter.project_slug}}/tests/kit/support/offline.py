"""Keep a test in this process from calling a real upstream, and let respx see its calls."""

import httpx
import pytest

from my_service.demo.server import PracticeUpstream
from my_service.kit.upstream.network.connections import Connections


@pytest.fixture(autouse=True)
def no_live_upstreams(monkeypatch):
    """Upstreams use httpx's own transport, which respx patches. The policy still applies.

    A call that is not mocked may reach a running `PracticeUpstream`. Any other fails the test,
    even if the app catches the error.
    """
    blocked = []

    async def check(event, details):
        if event != "connection.connect_tcp.started":
            return
        host, port = details["host"], details["port"]
        if host not in ("127.0.0.1", "localhost") or port not in PracticeUpstream.ports:
            blocked.append(f"{host}:{port}")
            raise AssertionError(_advice(blocked))

    async def checked(transport, request):
        if "upstream" in request.extensions:  # Also one that has a `transport` of its own.
            request.extensions["trace"] = check
        return await stock_send(transport, request)

    async def send(connections, request):
        limits = httpx.Limits(max_keepalive_connections=0)  # So there is nothing left to close.
        transport = httpx.AsyncHTTPTransport(verify=connections.tls or False, limits=limits)
        return await transport.handle_async_request(request)

    stock_send = httpx.AsyncHTTPTransport.handle_async_request
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", checked)
    monkeypatch.setattr(Connections, "handle_async_request", send)
    yield blocked
    if blocked:
        pytest.fail(_advice(blocked), pytrace=False)


def _advice(blocked):
    return (
        f"A call to {blocked[-1]} was stopped. Mock it with respx, or point its setting at the"
        " practice upstream in demo/practice.py."
    )
