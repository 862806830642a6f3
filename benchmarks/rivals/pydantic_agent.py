"""The agent on pydantic-ai."""

from collections.abc import AsyncIterator

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic_ai import Agent, AgentRunResultEvent
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from .clients import openai, search
from .common import Chat, sse

app = FastAPI()
agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=openai)), tools=[search])


@app.post("/v1/chat")
async def chat(body: Chat) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        async with agent.run_stream_events(body.messages[-1]["content"]) as stream:
            async for event in stream:
                match event:
                    case (
                        PartStartEvent(part=TextPart(content=text))
                        | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                    ):
                        yield sse("token", {"text": text})
                    case AgentRunResultEvent():
                        yield sse("done", {})

    return StreamingResponse(events(), media_type="text/event-stream")
