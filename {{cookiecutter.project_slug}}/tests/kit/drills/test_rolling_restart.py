"""Two replicas behind a real nginx are replaced under load, as an orchestrator would do it."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from my_service.demo.server import Call

from ..support.events import ending, read_events
from ..support.nginx import needs_nginx, nginx
from ..support.upstream import quick_source
from ..support.waiting import eventually


@needs_nginx
def test_no_request_fails_and_streams_are_not_buffered(serve, upstream, tmp_path):
    def start():
        return serve(auth="none", drain_delay=2.5, drain_timeout=5)

    def load():
        outcomes = []
        while not finished.is_set():
            for path in ("/v1/search?q=x", "/v1/search/stream?q=x"):
                outcomes.append(ending(client.get(url + path)))
        return outcomes

    replicas, finished = [start(), start()], threading.Event()
    with nginx(tmp_path, replicas) as (url, reload), httpx.Client(trust_env=False) as client:
        upstream.scripts["/news"] = Call.hang
        with client.stream("GET", f"{url}/v1/search/stream?q=x") as response:
            assert next(read_events(response))[0] == "result"

        upstream.scripts["/news"] = lambda call: (call.pause(0.1), quick_source(call))
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(load) for _ in range(4)]
            try:
                for old in list(replicas):
                    replicas.append(start())
                    old.signal()
                    eventually(lambda old=old: old.get("/readyz").status_code == 503)
                    replicas.remove(old)
                    reload()
                    assert old.wait() == 0
            finally:
                finished.set()
    outcomes = [outcome for each in clients for outcome in each.result()]
    assert len(outcomes) > 20
    assert set(outcomes) == {"done"}
    for replica in replicas:
        replica.signal(signal.SIGINT)  # With the fixture's SIGTERM, this skips the delay.
