"""The agent on pydantic-ai."""

from collections.abc import AsyncIterator

from fastapi.responses import StreamingResponse
from pydantic_ai import Agent, AgentRunResultEvent
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from .clients import openai, search
from .common import Chat, create_app, sse

app = create_app()
model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=openai))
agent = Agent(model, tools=[search])


def text_of(event: object) -> str:
    match event:
        case (
            PartStartEvent(part=TextPart(content=text))
            | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
        ):
            return text
    return ""


@app.post("/v1/chat")
async def chat(body: Chat) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        async with agent.run_stream_events(body.messages[-1]["content"]) as stream:
            async for event in stream:
                if text := text_of(event):
                    yield sse("token", {"text": text})
                elif isinstance(event, AgentRunResultEvent):
                    yield sse("done", {})

    return StreamingResponse(events(), media_type="text/event-stream")
