"""Drive one server with closed-loop clients, and check every reply."""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass, field

import aiohttp
from pydantic_core import from_json

from .seed import TURNS, conversation_id
from .upstream import RESULT, token
from .workloads import Work

# Shed clients ignore the one second of Retry-After, which makes the overload harsher.
_PAUSE_WHEN_SHED = 0.1


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    shed: int = 0


class Load:
    def __init__(self, session: aiohttp.ClientSession, url: str, work: Work) -> None:
        self._session, self._url, self._work = session, url + work.path, work
        self._chat = work.path.startswith("/v1/chat")
        history = [{"role": "user", "content": "lorem ipsum " * 80}] * (work.history_bytes // 1000)
        order = {"role": "user", "content": f"order: {work.tokens} {work.pause} {work.tools}"}
        self._body = json.dumps({"messages": [*history, order], "stream": work.stream}).encode()
        self._text = "".join(map(token, range(work.tokens)))
        self._results = {f"s{index}": RESULT for index in range(work.sources)}
        self._asked = 0

    async def run(self, seconds: float) -> Tally:
        """Each client sends requests until the time is up, and always finishes its last."""
        tally, end = Tally(), time.perf_counter() + seconds

        async def client(index: int) -> None:
            # Out of step, as real clients are: tokens that land together are cheaper.
            await asyncio.sleep(index / self._work.clients * min(0.5, seconds / 4))
            body = self._body
            for count in itertools.count():
                if self._work.stored_turns and count % self._work.stored_turns == 0:
                    body = await self._in_new_conversation()
                await self._request(tally, body)
                if time.perf_counter() > end:
                    return

        async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as group:
            for index in range(self._work.clients):
                group.create_task(client(index))
        return tally

    async def _in_new_conversation(self) -> bytes:
        async with self._session.post(self._url.replace("chat", "conversations")) as response:
            conversation = {"conversation_id": (await response.json())["id"]}
        return json.dumps(json.loads(self._body) | conversation).encode()

    def _next_url(self) -> str:
        self._asked += 1  # A new one each time, so that nobody gains from a cache.
        if count := self._work.conversations:
            return f"{self._url}/{conversation_id(self._asked * 7919 % count)}"
        return f"{self._url}?q=term+{self._asked}"

    async def _request(self, tally: Tally, question: bytes) -> None:
        began, body, waiting = time.perf_counter(), bytearray(), self._chat and self._work.stream
        async with (
            self._session.post(self._url, data=question, headers=_JSON)
            if self._chat
            else self._session.get(self._next_url())
        ) as response:
            async for data in response.content.iter_any():
                body += data
                if waiting and b"word0" in body:
                    waiting = False
                    tally.first_tokens.append(time.perf_counter() - began)
        if response.status == 503 and "APP_MAX_REQUESTS" in self._work.settings:
            tally.shed += 1
            await asyncio.sleep(_PAUSE_WHEN_SHED)
            return
        tally.latencies.append(time.perf_counter() - began)
        if response.status != 200 or not self._is_right(bytes(body)):
            raise RuntimeError(f"wrong reply ({response.status}): {bytes(body[-300:])!r}")

    def _is_right(self, body: bytes) -> bool:
        if self._work.conversations:
            return len(from_json(body)["messages"]) == 2 * TURNS
        if not self._work.stream:
            reply = from_json(body)
            return bool(
                reply["text"] == self._text if self._chat else reply["results"] == self._results
            )
        *lines, last = [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]
        items = from_json(b"[%b]" % b",".join(lines))
        if last == b"[DONE]":
            return self._text == "".join(i["choices"][0]["delta"].get("content", "") for i in items)
        if b"event: done" not in body:
            return False
        if self._chat:
            return self._text == "".join(item.get("text", "") for item in items)
        return self._results == {item["source"]: item["result"] for item in items}


_JSON = {"content-type": "application/json"}
