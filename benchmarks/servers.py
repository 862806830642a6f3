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
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .workloads import Work

OURS = "this template"
_APPS = {"pydantic-ai": "pydantic_agent", "openai": "openai_loop"}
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


@contextmanager
def upstream() -> Iterator[str]:
    port = _free_port()
    with _running(["benchmarks.upstream", str(port)], port, {}, under_test=False) as server:
        yield server.url


@contextmanager
def contender(name: str, work: Work, upstream_url: str, package: str) -> Iterator[Server]:
    port = _free_port()
    env = {
        "APP_SOURCES": json.dumps({f"s{n}": f"{upstream_url}/s{n}" for n in range(work.sources)}),
        "APP_MODEL_URL": f"{upstream_url}/v1",
        "APP_MODEL_NAME": "m",
        "APP_PORT": str(port),
        "BENCH_POOL": str(work.clients * work.sources),
        "BENCH_CLIENT": name,
        **work.settings,
    }
    arguments = [package, "serve"]
    if name != OURS:
        app = f"benchmarks.rivals.{_APPS.get(name, 'fanout')}:app"
        arguments = [
            "uvicorn",
            app,
            f"--port={port}",
            "--no-access-log",
            "--timeout-keep-alive=620",
        ]
    with _running(arguments, port, env, under_test=True) as server:
        yield server
