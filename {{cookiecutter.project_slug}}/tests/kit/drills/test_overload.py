import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio

from my_service.demo.server import Call

from ..fixture.routes import Sources, router
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import after_all_arrive, quick_source, wait_for_calls
from ..support.waiting import eventually, takes


def add_routes():
    @router.get("/one")
    async def one(sources: Sources, name: str):
        return await sources[name].get_json()

    @router.get("/storm")
    async def storm(sources: Sources):
        generator = random.Random(1)

        async def call_and_give_up():
            for _ in range(100):
                with anyio.move_on_after(generator.uniform(0, 0.01)):
                    await sources["docs"].get_json()

        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(call_and_give_up)


def test_past_the_limit_requests_are_shed_while_probes_and_admitted_ones_go_on(serve, upstream):
    go = threading.Event()
    upstream.scripts["/news"] = lambda call: (call.wait_for(go.is_set), quick_source(call))
    service = serve(max_requests=2)
    with ThreadPoolExecutor() as pool:
        admitted = pool.map(service.get, ["/v1/search?q=x"] * 2)
        wait_for_calls(upstream, 6)
        with takes(0):
            shed = service.get("/v1/search?q=x")
        assert (ending(shed), shed.headers["retry-after"]) == ("overloaded", "1")
        assert service.get("/healthz").status_code == service.get("/readyz").status_code == 200
        assert service.metric("app_requests_in_flight") == 2
        go.set()
        assert [response.status_code for response in admitted] == [200, 200]


def test_thousands_of_cancellations_cost_a_tiny_pool_nothing(serve, upstream):
    service = serve(add_routes, max_connections=5)
    assert service.get("/storm").status_code == 200
    assert service.metric("app_pool_in_use") == 0

    upstream.calls.clear()
    upstream.scripts["/docs"] = after_all_arrive(upstream, 5, quick_source)
    with ThreadPoolExecutor(5) as pool:
        replies = pool.map(service.get, ["/one?name=docs"] * 5)
        assert [response.status_code for response in replies] == [200] * 5


def test_a_slow_upstream_cannot_take_the_connections_of_another(serve, upstream):
    upstream.scripts["/news"] = Call.hang
    service = serve(add_routes, max_connections=1)
    request = raw_request("/one?name=news")
    with service.connect(request), service.connect(request):
        eventually(lambda: service.metric("app_requests_in_flight") == 2)
        wait_for_calls(upstream, 1)
        assert service.get("/one?name=docs").status_code == 200
        assert service.metric("app_pool_in_use", upstream="news") == 1
        assert len(upstream.calls_to("/news")) == 1
