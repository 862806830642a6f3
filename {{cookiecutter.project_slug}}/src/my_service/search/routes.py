"""Three ways to fan out. The budget, disconnects and shutdown are handled below this layer."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from ..kit.concurrency.fanout import fan_out, fan_out_settled
from ..kit.concurrency.streams import Emit
from ..kit.events import Event
from ..kit.problems import report
from ..kit.upstream.client import Upstream
from ..kit.web.sse import OPENAPI_STREAM, EventStream

router = APIRouter(tags=["search"])

AT_ONCE = 64


async def get_sources(request: Request) -> dict[str, Upstream]:
    sources: dict[str, Upstream] = request.app.state.sources
    return sources


Sources = Annotated[dict[str, Upstream], Depends(get_sources)]
Text = Annotated[str, Query(min_length=1, max_length=2000)]


class Found(BaseModel):
    results: dict[str, Any] = {}
    errors: dict[str, str] = {}


@router.get("/v1/search")
async def search(sources: Sources, q: Text, partial: bool = False) -> Found:
    """Ask every source. One failure cancels the rest and fails the request, unless `partial`."""

    async def ask(name: str) -> Any:
        return await sources[name].get_json(params={"q": q})

    gather = fan_out_settled if partial else fan_out
    found = Found(results={}, errors={})
    for name, answer in zip(sources, await gather(ask, sources, limit=AT_ONCE), strict=True):
        if isinstance(answer, Exception):
            found.errors[name] = report(answer).code
        else:
            found.results[name] = answer
    return found


@router.get("/v1/search/stream", response_class=Response, responses=OPENAPI_STREAM)
async def search_stream(sources: Sources, q: Text) -> EventStream:
    """A `result` event for each source as it lands. One failure ends the stream with `error`."""

    async def produce(emit: Emit[Event]) -> None:
        async def ask(name: str) -> None:
            result = await sources[name].get_json(params={"q": q})
            await emit(Event("result", {"source": name, "result": result}))

        await fan_out(ask, sources, limit=AT_ONCE)

    return EventStream(produce)
