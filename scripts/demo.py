"""Generate a service, start it, and show each of the four patterns at work."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

TEMPLATE = Path(__file__).parents[1]


def install(folder: Path) -> Path:
    project = folder / "acme-agent"
    if not project.exists():  # Someone may have edited it since the last run.
        answers = ["--no-input", "project_name=Acme Agent"]
        generate = [sys.executable, "-m", "cookiecutter", str(TEMPLATE), "-o", str(folder)]
        subprocess.run([*generate, *answers], check=True, stdout=subprocess.DEVNULL)
    env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    sync = [sys.executable, "-m", "uv", "sync", "-q", "--no-dev", "--inexact"]
    subprocess.run(sync, cwd=project, env=env, check=True)
    return project


def fetch(url: str, question: str | None = None) -> HTTPResponse | urllib.error.HTTPError:
    body = {"messages": [{"role": "user", "content": question}], "stream": True}
    data = json.dumps(body).encode() if question else None
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response: HTTPResponse = direct.open(request, timeout=30)
    except urllib.error.HTTPError as error:
        return error
    return response


def show_stream(response: HTTPResponse | urllib.error.HTTPError) -> str:
    """Print the events as they come, and return how the stream ended."""
    name = ending = ""
    for line in response:
        if line.startswith(b"event: "):
            name = line[7:].decode().strip()
        elif line.startswith(b"data: "):
            data = json.loads(line[6:])
            if name == "token":
                print(data["text"], end="", flush=True)
            elif name == "tool_result":
                print(f"[{data['name']}: {data['outcome']}]", flush=True)
            elif name in ("done", "error"):
                ending = data.get("code", name)
                print(f"\n[{ending}]")
    return ending


def show_problem(url: str) -> str:
    began = time.monotonic()
    problem = json.load(fetch(url))
    print("{status} {code}: {detail}".format(**problem), f"({time.monotonic() - began:.1f} s)")
    return str(problem["code"])


def hang_up(method: str, url: str, counts_url: str, first: str, then: str) -> object:
    """Leave once `first` has been counted, and return the counts once `then` has."""

    def counts_once(name: str) -> object:
        deadline = time.monotonic() + 10
        while not (counts := json.load(fetch(counts_url)))[name] and time.monotonic() < deadline:
            time.sleep(0.02)
        return counts

    address = urlsplit(url)
    with closing(HTTPConnection(address.netloc)) as client:
        client.request(method, address.path)
        counts_once(first)
        time.sleep(0.1)
        print("The client hangs up:", counts_once(first))
    counts = counts_once(then)
    print("A moment later:     ", counts)
    return counts


def main(folder: Path) -> int:
    project = install(folder.resolve())
    env = {name: value for name, value in os.environ.items() if not name.startswith("APP_")}
    env |= {"APP_PORT": "0", "APP_DRAIN_TIMEOUT": "1", "APP_LOG_LEVEL": "error"}
    command = [str(project / ".venv/bin/acme-agent"), "demo"]
    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE) as service:
        try:
            found = re.search(
                rb"http://[\d.]+:\d+", service.stdout.readline() if service.stdout else b""
            )
            if found is None:
                return 1
            url, seen = found[0].decode(), list[object]()
            print("1. A streamed answer from the scripted model, with three tools side by side")
            seen.append(show_stream(fetch(f"{url}/v1/chat", "Hello")))
            print("\n2. A source drips a byte at a time, and the call's total timeout ends it")
            seen.append(show_problem(f"{url}/v1/search?q=drip"))
            print("\n3. One source fails while two hang, and both are cancelled")
            seen.append(show_problem(f"{url}/v1/search?q=fail"))
            print("\n4. A client leaves between a charge and its order, and the write completes")
            orders, locks = f"{url}/demo/orders", f"{url}/demo/locks"
            seen.append(hang_up("POST", orders, orders, "charges", "orders"))
            print(
                "\n5. A client leaves a read that holds a lock, and the awaited release still runs"
            )
            seen.append(hang_up("GET", f"{url}/demo/report", locks, "taken", "released"))
            print("\n6. SIGTERM in the middle of an answer that will never end")
            stream = fetch(f"{url}/v1/chat", "Please stall")
            service.terminate()
            seen += [show_stream(stream), service.wait(10)]
            print(f"The service exited with status {service.returncode}.")
        finally:
            service.kill()
    print(f"\nThe project is in {project}\nRun `make demo` there, and open the chat page.")
    finished = [{"charges": 1, "orders": 1}, {"taken": 1, "released": 1}]
    expected = ["done", "call_timeout", "upstream_error", *finished, "shutting_down", 0]
    return 0 if seen == expected else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
