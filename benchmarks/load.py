"""Drive one server with closed-loop clients, and check every reply."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from .routes import PIECE
from .seed import TURNS, conversation_id
from .upstream import RESULT, token
from .workloads import Work

# Shed clients ignore the one second of Retry-After, which makes the overload harsher.
_PAUSE_WHEN_SHED = 0.1
_JSON = {"content-type": "application/json"}


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)


class Shed(Exception):
    pass


class Load:
    """A subclass makes one exchange. `count` is how many that client has made before."""

    def __init__(self, session: aiohttp.ClientSession, url: str, work: Work) -> None:
        self.session, self.url, self.work = session, url + work.path, work
        self.tally, self.serial = Tally(), itertools.count()

    async def is_right(self, client: int, count: int) -> bool:
        raise NotImplementedError

    async def run(self, seconds: float) -> Tally:
        """Each client sends requests until the time is up, and always finishes its last."""
        self.tally, end = Tally(), time.perf_counter() + seconds

        async def client(index: int) -> None:
            # Out of step, as real clients are: tokens that land together are cheaper.
            await asyncio.sleep(index / self.work.clients * min(0.5, seconds / 4))
            for count in itertools.count():
                began = time.perf_counter()
                try:
                    if not await self.is_right(index, count):
                        raise RuntimeError(f"a wrong reply in: {self.work.title}")
                    self.tally.latencies.append(time.perf_counter() - began)
                except Shed:
                    await asyncio.sleep(_PAUSE_WHEN_SHED)
                if time.perf_counter() > end:
                    return

        async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as group:
            for index in range(self.work.clients):
                group.create_task(client(index))
        return self.tally

    async def fetch(self, url: str, data: object = None, asked_at: float | None = None) -> bytes:
        """With `asked_at`, it notes how long after that the first token came."""
        body, session = bytearray(), self.session
        request = session.get(url) if data is None else session.post(url, data=data, headers=_JSON)
        async with request as response:
            async for piece in response.content.iter_any():
                body += piece
                if asked_at and b"word0" in body:
                    self.tally.first_tokens.append(time.perf_counter() - asked_at)
                    asked_at = None
        if response.status == 503 and "APP_MAX_REQUESTS" in self.work.settings:
            raise Shed
        if not response.ok:
            raise RuntimeError(f"status {response.status}: {bytes(body[-300:])!r}")
        return bytes(body)


def _events(body: bytes) -> list[Any]:
    """Their data, without the last. There are none unless the stream has ended well."""
    lines = [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]
    ended = b"event: done" in body or lines[-1] == b"[DONE]"
    return list(from_json(b"[%b]" % b",".join(lines[:-1]))) if ended else []


class Search(Load):
    async def is_right(self, client: int, count: int) -> bool:
        # A new URL each time, so that nobody gains from a cache.
        body = await self.fetch(f"{self.url}?q=term+{next(self.serial)}")
        if self.work.stream:
            found = {item["source"]: item["result"] for item in _events(body)}
        else:
            found = from_json(body)["results"]
        return bool(found == {f"s{n}": RESULT for n in range(self.work.sources)})


class Chat(Load):
    def __init__(self, session: aiohttp.ClientSession, url: str, work: Work) -> None:
        super().__init__(session, url, work)
        prose = 'Lorem ipsum dolor sit amet, "consectetur" elit.\n' * 19
        turn = [{"role": role, "content": prose} for role in ("user", "assistant")]
        history = turn * (work.size // 2000)
        tool = "mcp__search" if work.mcp else "search"
        order = f"order: {work.tokens} {work.pause} {work.tools} {tool}"
        self.body = {"messages": [*history, {"role": "user", "content": order}]}
        self.questions = [to_json(self.body | {"stream": work.stream})] * work.clients
        self.text = "".join(map(token, range(work.tokens)))

    async def is_right(self, client: int, count: int) -> bool:
        if self.work.stored_turns and count % self.work.stored_turns == 0:
            new = from_json(await self.fetch(self.url.replace("chat", "conversations"), b""))
            options = {"stream": True, "conversation_id": new["id"]}
            self.questions[client] = to_json(self.body | options)
        began = time.perf_counter() if self.work.stream else None
        return self.is_the_answer(await self.fetch(self.url, self.questions[client], began))

    def is_the_answer(self, body: bytes) -> bool:
        if not self.work.stream:
            return bool(from_json(body)["text"] == self.text)
        return self.text == "".join(
            item["choices"][0]["delta"].get("content", "")
            if "choices" in item
            else item.get("text", "")
            for item in _events(body)
        )


class Run(Chat):
    async def is_right(self, client: int, count: int) -> bool:
        began, run = time.perf_counter(), await self.fetch(self.url, to_json(self.body))
        events = f"{self.url}/{from_json(run)['id']}/events"
        return self.is_the_answer(await self.fetch(events, None, began))


class Read(Load):
    async def is_right(self, client: int, count: int) -> bool:
        identifier = conversation_id(next(self.serial) * 7919 % self.work.conversations)
        return len(from_json(await self.fetch(f"{self.url}/{identifier}"))["messages"]) == 2 * TURNS


class Order(Load):
    async def is_right(self, client: int, count: int) -> bool:
        lines = self.work.size // 100
        line = to_json({"product": "p" * 72, "quantity": 1})
        body = b'{"lines":[%b]}' % b",".join([line] * lines)
        return int(await self.fetch(self.url, body)) == lines


class Upload(Load):
    async def is_right(self, client: int, count: int) -> bool:
        async def pieces() -> AsyncIterator[bytes]:
            for _ in range(self.work.size // len(PIECE)):
                yield PIECE

        async with self.session.post(self.url, data=pieces()) as response:
            return bool(await response.json() == self.work.size)


class Download(Load):
    async def is_right(self, client: int, count: int) -> bool:
        async with self.session.get(f"{self.url}?size={self.work.size}") as response:
            return sum([len(each) async for each in response.content.iter_any()]) == self.work.size


class Echo(Load):
    def __init__(self, session: aiohttp.ClientSession, url: str, work: Work) -> None:
        super().__init__(session, url, work)
        self.sockets: dict[int, aiohttp.ClientWebSocketResponse[Any]] = {}

    async def is_right(self, client: int, count: int) -> bool:
        if client not in self.sockets:
            self.sockets[client] = await self.session.ws_connect(self.url)
        await self.sockets[client].send_str(text := str(count).ljust(self.work.size))
        return bool(await self.sockets[client].receive_str() == text)


def load_for(session: aiohttp.ClientSession, url: str, work: Work) -> Load:
    kinds = (Search, Chat, Run, Read, Order, Upload, Download, Echo)
    return next(each for each in kinds if each.__name__.lower() == work.kind)(session, url, work)
