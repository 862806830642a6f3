"""Large and hostile chats, under a cap on memory. `make soak` runs more rounds of them."""

import json
import os
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from my_service.demo import model

from ..support.service import raw_request
from ..support.waiting import eventually

ROUNDS = int(os.environ.get("MEMORY_ROUNDS", "1"))
MB = 1_000_000


@pytest.fixture
def backend():
    return "asyncio"


def capped():
    """The manifest's limit. An allocation past it fails, which the drill sees as a 500."""
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))


def chat(content, count=1, **more):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": content} for n in range(count)], **more}


def script(call):
    start = call.body[:400]
    call.body = b""  # Or the drill itself would keep every one.
    if b"refuse" in start:
        call.reply({"error": "no"}, 400)
    elif b"flood" in start:
        model.begin(call)
        call.write(model.delta(content="x" * 8 * MB))
        model.finish(call)
    else:
        call.pause(0.3)
        model.say(call, "ok")


def requests():
    """Each with how many are sent at once."""
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 8 * MB}}]
    bodies = {
        "long": (chat("word " * 20, 30_001), 3),
        "image": (chat(image), 20),
        "emoji": (chat("x" * 8 * MB + "\U0001f600"), 6),
        "refused": (chat("refuse " + "x" * 8 * MB), 10),
        "empty messages": (chat("", 200_000), 3),
        "nested": (chat("Hi", metadata={"a": [[]] * 2 * MB}), 3),
        "flood": (chat("flood", stream=True), 12),
    }
    return {k: (raw_request("/v1/chat/completions", b), n) for k, (b, n) in bodies.items()}


def test_no_mix_passes_600_mb_and_memory_is_given_back(serve, upstream):
    def send(name):
        with suppress(ConnectionError), service.connect(made[name][0], 4096) as client:
            status = client.recv(12)[9:].decode()
            if name == "flood":
                done.wait(1)  # It reads no more.
            return name, status
        return name, "503"  # It was refused while it was still sending.

    def watch():
        while not done.wait(0.01):
            sizes.append(service.process.memory_info().rss / MB)

    upstream.scripts[model.PATH] = script
    service, made = serve(capped, env={"ALLOW_BLOCKING_CALLS": "1"}), requests()
    sizes, done, outcomes = [service.process.memory_info().rss / MB], threading.Event(), Counter()
    alone = dict(map(send, made))
    assert alone == dict.fromkeys(made, "200") | {
        "refused": "502",
        "empty messages": "413",
        "nested": "413",
    }
    with ThreadPoolExecutor(60) as pool:
        pool.submit(watch)
        try:
            for _ in range(ROUNDS):
                for names in [[name] * count for name, (_, count) in made.items()] + [[*made] * 5]:
                    outcomes.update(pool.map(send, names))
                upstream.calls.clear()
        finally:
            done.set()
    print(json.dumps({"idle": sizes[0], "peak": max(sizes)}), outcomes)
    assert {status for _, status in outcomes} == {"200", "413", "502", "503"}
    assert max(sizes) < 600
    eventually(lambda: service.metric("app_held_bytes") == 0)
    # Python keeps any 1 MB arena in which one object lives on, which leaves 20 to 60 MB.
    eventually(lambda: service.process.memory_info().rss / MB < sizes[0] + 90)
