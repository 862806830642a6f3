"""The real service in a real process. Forking a preloaded one makes a start take 0.1 s."""

import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import warnings
from contextlib import contextmanager, suppress

import httpx
import psutil
from blockbuster import blockbuster_ctx
from prometheus_client.parser import text_string_to_metric_families

import my_service
from my_service.kit.runtime.environment import as_variables

from .waiting import eventually

PACKAGE = my_service.__name__
_processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_preloaded = ["hypercorn.asyncio", "hypercorn.trio", "pytest", __name__]
_preloaded += [f"{PACKAGE}.kit.runtime.launch"]
_preloaded += [f"{PACKAGE}.kit.agent"]  # [agent]
_preloaded += [f"{PACKAGE}.kit.storage"]  # [storage]
_processes.set_forkserver_preload(_preloaded)


@contextmanager
def detect_blocking_calls():
    with blockbuster_ctx(PACKAGE) as detector:
        for function in detector.functions.values():
            # Reading source lines for a traceback, which FastAPI also does once for each route.
            function.can_block_in("linecache.py", ["updatecache", "checkcache"])
            function.can_block_in("inspect.py", "getsourcelines")
            function.can_block_in("mimetypes.py", "init")  # Once, for the first file that is sent.
            function.can_block_in("<frozen importlib._bootstrap>", "_find_and_load")
            function.can_block_in("dbos/_dbos.py", ["__init__", "launch"])  # [storage]
        yield detector


def developers_variables():
    """Those that would point a test at something real."""
    ours = ("APP_", "OTEL_")
    return [
        each
        for each in os.environ
        if each.upper().startswith(ours) or each.upper().endswith("_PROXY")
    ]


def _run(main, env, setup, folder):
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND), 2)
    for name in developers_variables():
        del os.environ[name]
    os.environ.update(env)
    warnings.simplefilter("error")
    # httpx does not close its own nested generators when a reply is abandoned.
    warnings.filterwarnings("ignore", "Async generator 'httpx", ResourceWarning)
    with detect_blocking_calls() as detector:
        if env.get("ALLOW_BLOCKING_CALLS"):
            detector.deactivate()
        if setup is not None:
            setup()
        main(["serve"])


class Service:
    """`setup` is a module-level function. It runs in the process, before the service starts.

    A blocking call on the event loop raises there, unless `env` sets ALLOW_BLOCKING_CALLS.
    """

    def __init__(self, main, settings, env, setup, folder):
        self.folder = folder
        self.expect_traceback = False
        (folder / "log").touch()
        env = env | as_variables(settings)
        self._process = _processes.Process(target=_run, args=(main, env, setup, folder))
        self._client = httpx.Client(timeout=20, trust_env=False, verify=False)
        self.get, self.post, self.stream = self._client.get, self._client.post, self._client.stream
        self.delete = self._client.delete
        self._waited = False

    def __enter__(self):
        self._process.start()
        self.process = psutil.Process(self._process.pid)
        return self

    def __exit__(self, *_):
        self._client.close()
        try:
            if not self._waited:
                assert self._process.exitcode is None
                self.signal()
                assert self.wait() == 0
            assert self.expect_traceback or "Traceback" not in self.log
        finally:
            self._process.kill()
            self._process.join()
            print(self.log[-20_000:])  # pytest shows it if the test failed.

    def wait_until_ready(self, url=None):
        eventually(lambda: url or self.lines("serving") or self._process.exitcode is not None, 30)
        assert self._process.exitcode is None, self.log
        self.url = self._client.base_url = url or self.lines("serving")[0]["url"]
        self.port = self._client.base_url.port
        eventually(lambda: accepts_connections(self.port))
        assert self.get("/healthz").status_code == 200

    @property
    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8")

    def lines(self, event):
        whole = self.log.split("\n")[:-1]
        parsed = (json.loads(line) for line in whole if line.startswith("{"))
        return [line for line in parsed if line["event"] == event]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def connect(self, request=b"", receive_buffer=None):
        """A bare socket, for what no HTTP client would do."""
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(20)
        try:
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(request)
        except OSError:  # The ledger drill goes on after this, and an unclosed socket is a warning.
            connection.close()
            raise
        return connection

    def signal(self, number=signal.SIGTERM):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self.wait()

    def wait(self, timeout=15):
        self._waited = True
        self._process.join(timeout)
        return self._process.exitcode


def free_port():
    """A port that stays free until the test uses it.

    It is below the range that the kernel gives out for port 0. One from that range could go to
    another test's server in the meantime, which would then get this test's requests.
    """
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def raw_request(path, body=None, **headers):
    data = b"" if body is None else json.dumps(body).encode()
    if body is not None:
        headers = {"content_type": "application/json", "content_length": len(data)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    method = "GET" if body is None else "POST"
    return f"{method} {path} HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n".encode() + data
