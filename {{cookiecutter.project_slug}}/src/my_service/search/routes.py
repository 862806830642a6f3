"""The example: ask several sources at once. `make remove-example` deletes it.

Patterns 1 to 3 are marked below. `service.py` has each call's timeout, and pattern 4.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel

from .. import kit
from ..kit import Emit, Event, EventStream, Upstream, budget, fan_out, fan_out_settled
from ..service import ResourcesDep

router = APIRouter(tags=["search"])

AT_ONCE = 64
SECONDS = 60


async def get_sources(resources: ResourcesDep) -> dict[str, Upstream]:
    return resources.sources


Sources = Annotated[dict[str, Upstream], Depends(get_sources)]
Text = Annotated[str, Query(min_length=1, max_length=2000)]


class Found(BaseModel):
    results: dict[str, Any] = {}
    errors: dict[str, str] = {}


@router.get("/v1/search")
async def search(resources: ResourcesDep, q: Text, partial: bool = False) -> Found:
    """Ask every source. One failure cancels the rest and fails the request, unless `partial`."""
    sources = resources.sources

    async def ask(name: str) -> Any:
        return await sources[name].get_json(params={"q": q})

    # Pattern 1, a budget around the calls. Each attempt has a timeout, but retries and queueing
    # add up, and this bounds their sum. It can only shorten the request's own budget. To give a
    # route more time, put `@route_rules(budget=...)` under its decorator.
    with budget(min(SECONDS, kit.time_left()), "the search"):
        # Pattern 2, fan-out. `fan_out` cancels the other calls at the first failure, and raises
        # that error itself, not a group. `fan_out_settled` returns errors in place of results.
        answers = await (fan_out_settled if partial else fan_out)(ask, sources, limit=AT_ONCE)

    found = Found(results={}, errors={})
    for name, answer in zip(sources, answers, strict=True):
        if isinstance(answer, Exception):
            found.errors[name] = kit.report(answer).code
        else:
            found.results[name] = answer
    return found


@router.get("/v1/search/stream", response_class=Response, responses=kit.OPENAPI_STREAM)
async def search_stream(sources: Sources, q: Text) -> EventStream:
    """A `result` event for each source as it lands. One failure ends the stream with `error`."""

    # Pattern 3, a producer. It calls `emit` where a generator would `yield`, so its task group
    # never stays open around somebody else's code. A client that leaves cancels it. If shutdown
    # cannot wait for it (pattern 4), the client's last event is a `shutting_down` error.
    async def produce(emit: Emit[Event]) -> None:
        async def ask(name: str) -> None:
            result = await sources[name].get_json(params={"q": q})
            await emit(Event("result", {"source": name, "result": result}))

        await fan_out(ask, sources, limit=AT_ONCE)

    return EventStream(produce)
