"""Start the processes. The server under test gets one core, and everything else the others."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import trustme

from .postgres import postgres
from .workloads import BARE, Work

OURS = "this template"
_APPS = {
    "pydantic-ai": "pydantic_agent",
    "pydantic-ai on DBOS": "pydantic_dbos",
    "openai": "openai_loop",
    "FastAPI": "plain",
}
_CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


@dataclass
class Server:
    url: str
    process: psutil.Process
    seconds_to_ready: float
    folder: Path

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return float(times.user + times.system)


def pin(pid: int, *, under_test: bool) -> None:
    if sys.platform == "linux" and len(_CORES) > 1:
        os.sched_setaffinity(pid, _CORES[:1] if under_test else _CORES[1:])


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _running(
    arguments: list[str], port: int, env: dict[str, str], *, under_test: bool
) -> Iterator[Server]:
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "no_proxy": "*", **env}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # Or start-up times would include compiling.
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], env=env, cwd=folder, stdout=log, stderr=log
        )
        try:
            pin(process.pid, under_test=under_test)
            while not _answers(url):
                if process.poll() is not None or time.perf_counter() - began > 60:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.005)
            yield Server(
                url, psutil.Process(process.pid), time.perf_counter() - began, Path(folder)
            )
        finally:
            process.kill()
            process.wait()


def _answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with suppress(urllib.error.HTTPError):  # A rival's 404 shows that it is up.
            direct.open(f"{url}/readyz", timeout=60).close()
    except OSError:
        return False
    return True


@dataclass
class Upstream:
    url: str
    tls_url: str
    authority: str
    """The file with the certificate that has signed its own."""


@contextmanager
def upstream() -> Iterator[Upstream]:
    port, tls_port, signer = _free_port(), _free_port(), trustme.CA()
    with (
        signer.cert_pem.tempfile() as authority,
        signer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
    ):
        arguments = ["benchmarks.upstream", str(port), str(tls_port), certificate]
        with _running(arguments, port, {}, under_test=False) as server:
            yield Upstream(server.url, f"https://127.0.0.1:{tls_port}", authority)


@contextmanager
def _mcp_server() -> Iterator[dict[str, str]]:
    port = _free_port()
    with _running(["benchmarks.mcp_server", str(port)], port, {}, under_test=False) as server:
        url, config = f"{server.url}/mcp", server.folder / "mcp.json"
        config.write_text(json.dumps({"mcpServers": {"mcp": {"url": url}}}))
        yield {"APP_MCP_CONFIG": str(config), "BENCH_MCP_URL": url}


def _command(name: str, work: Work, port: int) -> list[str]:
    if name != OURS:
        app = f"benchmarks.rivals.{_APPS.get(name, 'fanout')}:app"
        return ["uvicorn", app, f"--port={port}", "--no-access-log", "--timeout-keep-alive=620"]
    if work.path.startswith("/own/"):
        return ["benchmarks.extended", "serve"]
    return ["bench_durable" if work.database else "bench_agent", "serve"]


@contextmanager
def contender(name: str, work: Work, upstream: Upstream) -> Iterator[Server]:
    port, url = _free_port(), upstream.tls_url if work.tls else upstream.url
    env = {
        "APP_SOURCES": json.dumps({f"s{n}": f"{url}/s{n}" for n in range(work.sources)}),
        "APP_MODEL_URL": f"{url}/v1",
        "APP_MODEL_NAME": "m",
        "APP_PORT": str(port),
        "BENCH_POOL": str(work.clients * work.sources),
        "BENCH_CLIENT": name.removesuffix(BARE),
        "BENCH_BARE": "yes" if name.endswith(BARE) else "",
        **work.settings,
    }
    with ExitStack() as stack:
        if work.tls:
            env["SSL_CERT_FILE"] = upstream.authority
        if work.mcp:
            env |= stack.enter_context(_mcp_server())
        if work.database == "postgresql":
            env["APP_DATABASE_URL"] = stack.enter_context(postgres(_free_port()))
        elif work.database:
            env["APP_DATABASE_URL"] = "sqlite:///data.db"
        command = _command(env["BENCH_CLIENT"], work, port)
        yield stack.enter_context(_running(command, port, env, under_test=True))
