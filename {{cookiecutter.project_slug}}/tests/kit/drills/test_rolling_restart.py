"""Two replicas behind a real nginx are replaced under load, as an orchestrator would do it."""

import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from my_service.demo.server import Call

from ..support.events import ending, read_events
from ..support.service import accepts_connections, free_port
from ..support.upstream import quick_source
from ..support.waiting import eventually

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH')}{os.pathsep}/usr/sbin")
CONFIG = """
daemon off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream replicas { SERVERS keepalive 8; }
    server {
        listen 127.0.0.1:PORT;
        keepalive_timeout 0;  # A reload drops idle clients, which is not the service's doing.
        location / {
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_next_upstream off;  # No retry may hide a failure.
        }
    }
}
"""


@contextmanager
def nginx(folder, replicas):
    port = free_port()

    def write_config():
        servers = "".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
        (folder / "conf").write_text(CONFIG.replace("SERVERS", servers).replace("PORT", str(port)))

    def reload():
        old = set(psutil.Process(process.pid).children())
        write_config()
        process.send_signal(signal.SIGHUP)
        eventually(lambda: not old & set(psutil.Process(process.pid).children()))

    write_config()
    with subprocess.Popen([NGINX, "-e", "stderr", "-p", folder, "-c", "conf"]) as process:
        try:
            eventually(lambda: accepts_connections(port))
            yield f"http://127.0.0.1:{port}", reload
        finally:
            process.terminate()


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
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
