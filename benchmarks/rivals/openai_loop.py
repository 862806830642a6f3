"""An agent loop written straight on the openai SDK."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from .clients import openai, search
from .common import Chat, create_app, sse


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        if url := os.environ.get("BENCH_MCP_URL"):
            from mcp import Client

            app.state.mcp = await stack.enter_async_context(Client(url))
        yield


app = create_app(lifespan)

_TEXT = {"type": "string"}
_PARAMETERS = {"type": "object", "properties": {"source": _TEXT, "query": _TEXT}}
TOOLS: Any = [{"type": "function", "function": {"name": "search", "parameters": _PARAMETERS}}]


async def use_tool(arguments: dict[str, str]) -> str:
    if mcp := getattr(app.state, "mcp", None):
        return str((await mcp.call_tool("search", arguments)).content[0].text)
    return await search(**arguments)


async def chunks(messages: list[Any]) -> AsyncIterator[Any]:
    """Yield the model's chunks that hold text."""
    for _ in range(16):
        calls: dict[int, Any] = {}
        async with await openai.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, stream=True
        ) as stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    if choice.delta.content:
                        yield chunk
                    for part in choice.delta.tool_calls or ():
                        function = {"name": "search", "arguments": ""}
                        new = {"id": part.id, "type": "function", "function": function}
                        call = calls.setdefault(part.index, new)
                        call["function"]["arguments"] += part.function and part.function.arguments
        if not calls:
            return
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        work = [use_tool(json.loads(call["function"]["arguments"])) for call in calls.values()]
        for call, result in zip(calls.values(), await asyncio.gather(*work), strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


@app.post("/v1/chat", response_model=None)
async def chat(body: Chat) -> StreamingResponse | dict[str, str]:
    if not body.stream:
        return {"text": "".join([c.choices[0].delta.content async for c in chunks(body.messages)])}

    async def events() -> AsyncIterator[str]:
        async for chunk in chunks(body.messages):
            yield sse("token", {"text": chunk.choices[0].delta.content})
        yield sse("done", {})

    return StreamingResponse(events(), media_type="text/event-stream")


@app.post("/v1/chat/completions")
async def completions(body: Chat) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        async for chunk in chunks(body.messages):
            yield f"data: {chunk.model_dump_json(exclude_unset=True)}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
