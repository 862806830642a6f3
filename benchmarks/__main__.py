"""Run each contender in turn on the same work, and print the medians of several rounds."""

import argparse
import asyncio
import json
import os
import resource
import statistics
import time
from pathlib import Path

import aiohttp
import uvloop

from . import servers
from .chart import draw
from .load import load_for
from .postgres import PG_CTL
from .seed import seed
from .servers import OURS
from .workloads import EVERYTHING, HEADLINE, Work

Figures = dict[str, float]

COLUMNS = {
    "cpu": "CPU ms/reply",
    "rate": "Replies/s",
    "p50": "p50 ms",
    "p99": "p99 ms",
    "first": "First token ms",
    "idle": "Idle MB",
    "peak": "Peak MB",
    "ready": "Ready ms",
}


async def measure(server: servers.Server, work: Work, seconds: float) -> Figures:
    peak = idle = server.process.memory_info().rss

    async def watch_memory() -> None:
        nonlocal peak
        while True:
            peak = max(peak, server.process.memory_info().rss)
            await asyncio.sleep(0.1)

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as group:
        watcher = group.create_task(watch_memory())
        load = load_for(session, server.url, work)
        await load.run(1)  # Warm up, and open the connections.
        cpu, began = server.cpu_seconds(), time.perf_counter()
        tally = await load.run(seconds)
        cpu, elapsed = server.cpu_seconds() - cpu, time.perf_counter() - began
        watcher.cancel()
    latencies = sorted(tally.latencies)
    return {
        "cpu": cpu / len(latencies) * 1000,
        "rate": len(latencies) / elapsed,
        "p50": statistics.median(latencies) * 1000,
        "p99": latencies[int(len(latencies) * 0.99)] * 1000,
        "first": statistics.median(tally.first_tokens or [0]) * 1000,
        "idle": idle / 2**20,
        "peak": peak / 2**20,
        "ready": server.seconds_to_ready * 1000,
    }


def compare(
    work: Work, upstream: servers.Upstream, options: argparse.Namespace
) -> dict[str, Figures]:
    names = [OURS, *([] if options.alone else work.rivals)]
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    for _ in range(options.rounds or work.rounds):
        for name in names:
            with servers.contender(name, work, upstream) as server:
                seed(server.folder / "data.db", work.conversations)
                rounds[name].append(uvloop.run(measure(server, work, options.seconds)))
    return {
        name: {key: statistics.median(each[key] for each in figures) for key in COLUMNS}
        for name, figures in rounds.items()
    }


def row(work: Work, name: str, results: dict[str, Figures]) -> str:
    ratio = "" if name == OURS else f"{results[name]['cpu'] / results[OURS]['cpu']:.2f}x"
    if target := work.rivals.get(name):
        ratio += f" (target {target:g}x)"
    cpu, *rest = results[name].values()
    cells = [
        f"{cpu:.{3 if cpu < 0.2 else 2}f}",
        *(f"{value:.0f}" if value else "" for value in rest),
    ]
    return f"| {work.title if name == OURS else ''} | {name} | {ratio} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of: {' '.join(EVERYTHING)}")
    parser.add_argument("--rounds", type=int, help="by default, 3 where there is a target")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the rivals")
    parser.add_argument("--output", type=Path, help="a folder for the JSON and the chart")
    options = parser.parse_args()
    chosen = options.work or EVERYTHING
    if unknown := set(options.work) - set(EVERYTHING):
        parser.error(f"no such work: {' '.join(unknown)}")

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (10240, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    if not PG_CTL and any(EVERYTHING[key].database == "postgresql" for key in chosen):
        parser.error("PostgreSQL is not installed: install it, or name the work to measure")
    servers.pin(os.getpid(), under_test=False)
    print(f"| Work | Server | Its CPU over ours | {' | '.join(COLUMNS.values())} |")
    print("|---|---|" + "--:|" * (len(COLUMNS) + 1))
    results = {}
    with servers.upstream() as upstream:
        for key in chosen:
            results[key] = compare(EVERYTHING[key], upstream, options)
            for name in results[key]:
                print(row(EVERYTHING[key], name, results[key]), flush=True)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "results.json").write_text(json.dumps(results, indent=1))
        charted = {work.title: results[key] for key, work in HEADLINE.items() if key in results}
        (options.output / "cpu.svg").write_text(draw(charted))


if __name__ == "__main__":
    main()
