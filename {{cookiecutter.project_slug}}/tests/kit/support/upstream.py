"""Scripts for the practice upstream, and checks on what it saw."""

import time

import anyio
import httpx

from my_service.kit.upstream.client import Policy, Upstream

from .waiting import eventually


def quick_source(call):
    call.reply({"from": call.path[1:], "q": call.query.get("q")})


def answer_with(status, headers=None):
    return lambda call: call.reply({"error": "scripted"}, status, headers or {})


def in_turn(*scripts):
    """Use each script once, and then the last one for good."""
    queue = list(scripts)
    return lambda call: (queue.pop(0) if len(queue) > 1 else queue[0])(call)


def after_all_arrive(upstream, count, script):
    def wait_then_run(call):
        call.wait_for(lambda: sum(each.body == b"" for each in upstream.calls.copy()) >= count)
        script(call)

    return wait_then_run


def wait_for_calls(upstream, count, path=None):
    eventually(lambda: len(upstream.calls_to(path) if path else upstream.calls) >= count)


def assert_released(calls, within=0.5):
    """Each of these calls had its socket closed by the service."""
    calls, deadline = list(calls), time.monotonic() + within
    assert calls
    for call in calls:
        assert call.hung_up.wait(max(0, deadline - time.monotonic())), f"{call.path} is still open"


def assert_no_further_calls(upstream):
    before = len(upstream.calls)
    time.sleep(0.4)  # Longer than any backoff. There is no event for "nothing happened".
    assert len(upstream.calls) == before


class FakeTransport(httpx.AsyncBaseTransport):
    """For sweeps, which cannot use sockets. `answer(request)` returns the body's pieces."""

    def __init__(self, leases, answer):
        self._leases, self._answer = leases, answer

    async def handle_async_request(self, request):
        await self._leases.acquire()
        return httpx.Response(200, stream=_FakeBody(self._leases, self._answer(request)))


class _FakeBody(httpx.AsyncByteStream):
    def __init__(self, leases, pieces):
        self._leases, self._pieces, self._open = leases, list(pieces), True

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.sleep(0.01)
        if not self._pieces:
            raise StopAsyncIteration
        return self._pieces.pop(0)

    async def aclose(self):
        if self._open:
            await self._leases.release()
            self._open = False


def fake_upstream(leases, answer, connections=2):
    url, policy = httpx.URL("http://fake.invalid"), Policy(max_connections=connections)
    return Upstream("fake", url, policy, FakeTransport(leases, answer), {})
