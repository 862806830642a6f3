"""Keep a client's retries from running a tool again.

Three things tell a client, or us, that a request must not simply be done twice:

- A failure after a tool has started is a 424, a status that no client retries by itself.
- A request with an `Idempotency-Key` has a journal, and a repeat of it goes on from there. If the
  journal was in the memory of another process, the repeat is refused: see `claims.py`.
- The SDKs of OpenAI and Anthropic also retry when they get no reply at all, and number their
  attempts in a header. Such a retry runs a tool that is not repeatable only if this process knows
  that the attempt before it started none. That attempt may have gone to another replica.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial

import anyio

from ..problems import Problem
from ..runtime.lifespan import Runtime
from ..web.exchange import Exchange
from ..web.state import provided
from .claims import claim
from .contract import Turn
from .journal import Effect, Journal, RepeatRefused
from .records import digest
from .shelf import Shelf

_RETRIED_STATUSES = (408, 409, 429)  # And every 5xx.
_TURNS_SO_FAR = "turns_so_far"
_RETRY_ARRIVES_WITHIN = 15  # The SDKs wait 8 s at most.


class Repeats:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        # Requests whose last attempt failed here before any effect, and until when that counts.
        self._harmless: dict[str, list[float]] = {}

    @asynccontextmanager
    async def attempt(
        self, exchange: Exchange, turn: Turn, belongs_to: str | None, *, in_doubt: bool = False
    ) -> AsyncIterator[None]:
        """Run the block with the right journal for this request."""
        key = exchange.headers.get(b"idempotency-key", b"").decode("latin-1")
        number = exchange.headers.get(b"x-stainless-retry-count")
        # A route may ask several questions. Each has a journal of its own.
        earlier_turns = exchange.scope.get(_TURNS_SO_FAR, 0)
        exchange.scope[_TURNS_SO_FAR] = earlier_turns + 1
        if key and earlier_turns:
            key += f"\n{earlier_turns}"  # No header has a line break, so no client has this key.
        caller = await self._as_first_known(exchange.caller, key) if key else exchange.caller
        # `request()` is a hash of all the messages. It is lazy, because most requests never use it.
        asked = [turn.messages, *filter(None, [turn.options, turn.tools])]
        request = cache(partial(digest, caller, key, belongs_to, *asked))
        job = key and digest(caller, key)
        earlier, write = await self._shelf.open(job, belongs_to) if key else ({}, None)
        trusted = not in_doubt and (
            number in (None, b"0")
            or bool(key and (self._shelf.shared or earlier))
            or self._was_harmless(request())
        )
        journal = Journal(job, earlier, write if trusted else None, overlapping=bool(key))
        if key and await journal.remember("request", request()) != request():
            raise Problem(422, "invalid_request", "that Idempotency-Key had another body")
        journal.watchers.append(partial(self._before_effect, request, trusted))
        if key and not self._shelf.shared:
            holder = await journal.remember("holder", os.urandom(16).hex())
            folder = provided(exchange.scope, Runtime).settings.state_dir
            journal.watchers.append(partial(_if_claimed, partial(claim, folder, job, holder)))
        exchange.explain_failures(partial(_after_effects, journal))
        try:
            with journal.active():
                yield
        except BaseException:
            if trusted and number is not None and not journal.effects:
                self._note_harmless(request())
            raise

    async def _as_first_known(self, caller: str, key: str) -> str:
        """A retry may come just after the deploy that listed its bearer key under a name."""
        for former in self._shelf.former_ids(caller):
            if (await self._shelf.open(digest(former, key), None))[0]:
                return former
        return caller

    @asynccontextmanager
    async def _before_effect(
        self, request: Callable[[], str], trusted: bool, effect: Effect
    ) -> AsyncIterator[None]:
        if not trusted:
            because = "an earlier request that this one repeats or continues may have run it"
            raise RepeatRefused(effect.call.name, because)
        if self._harmless:  # An identical request's failure must not vouch for this one's retry.
            self._harmless.pop(request(), None)
        yield

    def _note_harmless(self, request: str) -> None:
        now = anyio.current_time()
        self._harmless[request] = [*self._unexpired(request), now + _RETRY_ARRIVES_WITHIN]
        while self._harmless[oldest := next(iter(self._harmless))][-1] < now:
            del self._harmless[oldest]

    def _was_harmless(self, request: str) -> bool:
        """Each harmless failure vouches for one retry."""
        vouchers = self._unexpired(request)
        if vouchers[1:]:
            self._harmless[request] = vouchers[1:]
        return bool(vouchers)

    def _unexpired(self, request: str) -> list[float]:
        return [due for due in self._harmless.pop(request, ()) if due > anyio.current_time()]


@asynccontextmanager
async def _if_claimed(claim: Callable[[], Awaitable[bool]], effect: Effect) -> AsyncIterator[None]:
    if not await claim():
        because = "an earlier request with this Idempotency-Key had a side effect"
        raise RepeatRefused(effect.call.name, because)
    yield


def _after_effects(journal: Journal, problem: Problem) -> Problem:
    if not journal.effects:
        return problem
    started = ", ".join(f"{each.call.name} ({each.result.outcome})" for each in journal.effects)
    invites_a_retry = problem.status >= 500 or problem.status in _RETRIED_STATUSES
    return problem.not_to_retry(
        f"These tools had started: {started}.", status=424 if invites_a_retry else None
    )
