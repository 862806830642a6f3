"""Mixed requests with random faults. `make soak` runs 100,000; the default is a short run."""

import asyncio
import json
import os
import random
import time
from collections import Counter

import aiohttp

from my_service.demo import model  # [agent]
from my_service.demo.server import Call

from ..support.service import raw_request
from ..support.upstream import answer_with, quick_source
from ..support.waiting import eventually

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "600"))
CLIENTS = 24
# The clients share this process with the upstream's threads, and may be held up for a second.
SEND_TIMEOUT = 3
OUTCOMES = {"done", "call_timeout", "budget_exceeded", "upstream_error", "overloaded"}
FAULTS = {
    "fine": quick_source,
    "hang": Call.hang,
    "drip": Call.drip,
    "cut": Call.cut,
    "busy": answer_with(503),
    "big": lambda call: call.reply("x" * 1_000_000),
}


def source(call):
    FAULTS[call.query["q"] if call.path == "/news" else "fine"](call)


# [agent:start]
def scripted_model(call):
    fault = call.json["messages"][1]["content"]
    if not model.tool_results(call):
        model.ask_for(
            call, [("search", {"source": name, "query": fault}) for name in ("docs", "news")]
        )
    elif fault in ("fine", "big"):
        model.say(call, ("word " if fault == "fine" else "x" * 50_000 + " ") * 20)
    else:
        FAULTS[fault](call)


# [agent:end]
def choose_request(generator, fault):
    requests = [
        (f"/v1/search{rest}q={fault}", None) for rest in ("?", "?partial=true&", "/stream?")
    ]
    # [agent:start]
    chat = {"messages": [{"role": "user", "content": fault}]}
    requests += [("/v1/chat", chat), ("/v1/chat", chat | {"stream": True})]
    # [agent:end]
    return generator.choice(requests)


async def one_request(service, session, seed):
    generator = random.Random(seed)
    fault = generator.choices(list(FAULTS), [90, 1, 1, 3, 3, 2])[0]
    behaviour = generator.choices(["stays", "leaves", "stalls"], [90, 9, 1])[0]
    path, body = choose_request(generator, "big" if behaviour == "stalls" else fault)
    if behaviour != "stays":
        request = raw_request(path, body)
        with await asyncio.to_thread(service.connect, request, 4096):
            await asyncio.sleep(
                SEND_TIMEOUT + 1 if behaviour == "stalls" else generator.uniform(0, 0.05)
            )
        return behaviour
    async with session.request("POST" if body else "GET", service.url + path, json=body) as reply:
        text = await reply.text()
    if reply.content_type != "text/event-stream":
        return json.loads(text).get("code", "done")
    assert text.count("event: done\n") + text.count("event: error\n") == 1
    name, data = text.strip().split("\n")[-2:]
    return "done" if name == "event: done" else json.loads(data[6:])["code"]


async def run(service, seeds, outcomes):
    async def client():
        for seed in seeds:
            outcomes[await one_request(service, session, seed)] += 1

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        for _ in range(CLIENTS):
            group.create_task(client())


def test_nothing_is_left_behind(serve, upstream):
    upstream.scripts = dict.fromkeys(upstream.scripts, source)
    upstream.scripts[model.PATH] = scripted_model  # [agent]
    limits = {"call_timeout": 1, "request_budget": 1.5, "max_requests": 22}
    service, outcomes, memory = serve(**limits, send_timeout=SEND_TIMEOUT), Counter(), []

    def resources():
        # Sockets and pipes. Files are left out, because a pool may open its own on first use.
        descriptors = service.process.num_fds() - len(service.process.open_files())
        return service.metric("app_tasks"), descriptors

    baseline = resources()
    for quarter in range(4):
        seeds = iter(range(quarter * REQUESTS // 4, (quarter + 1) * REQUESTS // 4))
        asyncio.run(run(service, seeds, outcomes))
        memory.append(service.process.memory_info().rss // 2**20)
    print(dict(outcomes), "MB after each quarter:", memory)

    assert {"done", "upstream_error"} <= set(outcomes) <= OUTCOMES | {"leaves", "stalls"}
    eventually(lambda: all(now <= then for now, then in zip(resources(), baseline, strict=True)))
    assert service.metric("app_pool_in_use") == service.metric("app_requests_in_flight") == 0
    assert memory[-1] - memory[1] < 25
    cpu = sum(service.process.cpu_times()[:2])
    time.sleep(1)
    assert sum(service.process.cpu_times()[:2]) - cpu < 0.1
