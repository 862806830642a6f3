"""One route for each way of being stopped. HOST says what serves them.

`serve` is a generated service, `protect` is an existing app on uvicorn, and `plain` is that app
without the kit. With MIDDLEWARE, every route is behind `@app.middleware("http")`.
"""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import anyio
import uvicorn
from acme_agent import kit
from acme_agent.kit import agent
from acme_agent.kit.agent.contract import ToolCall
from acme_agent.kit.runtime.launch import launch
from acme_agent.kit.telemetry import routes as operations
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse
from uses import open_libraries

HOST, SECONDS = os.environ["HOST"], float(os.environ["SECONDS"])
uses, tool = {}, agent.Registry()


@asynccontextmanager
async def lifespan(app):
    async with open_libraries() as opened:
        uses.update(opened)
        yield


@asynccontextmanager
async def service_lifespan(app):
    async with kit.open_runtime(app, kit.KitSettings) as runtime:
        uses.update(await runtime.enter(open_libraries()))
        app.state.toolbox = await agent.open_toolbox(runtime, tool, agent.Context(None))
        runtime.provide(agent.Chats(None))
        yield runtime.state


app = FastAPI(lifespan=service_lifespan if HOST == "serve" else lifespan)


@app.get("/tasks")
async def tasks():
    """How many are running LangGraph's code."""
    places = (task.get_coro().cr_code.co_filename for task in asyncio.all_tasks())
    return sum("langgraph" in place for place in places)


@app.get("/wait/{name}")
async def wait(name: str):
    await uses[name]()


@app.get("/budget/{name}")
@kit.route_rules(budget=SECONDS)
async def budget(name: str):
    with kit.call_timeout(30, name):
        await kit.fan_out(lambda _: uses[name](), [1], limit=1)


@app.get("/timeout/{name}")
async def timeout(name: str):
    try:
        with kit.call_timeout(SECONDS, name):
            await uses[name]()
    except kit.CallTimeout:
        return "caught"


@app.get("/anyio/{name}")
async def plain_scope(name: str):
    with anyio.move_on_after(SECONDS):
        await uses[name]()


@app.get("/sibling/{name}")
async def sibling(name: str):
    async def fail():
        await anyio.sleep(SECONDS)
        raise kit.Problem(502, "upstream_error", "a sibling failed")

    await kit.fan_out(lambda fn: fn(), [uses[name], fail], limit=2)


@app.get("/producer/{name}")
async def producer(name: str):
    async def produce(emit):
        await emit(kit.Event("first", 1))
        await uses[name]()

    return kit.EventStream(produce)


async def generate(name: str):
    yield "first"
    await uses[name]()


app.get("/event_source/{name}", response_class=EventSourceResponse)(generate)


@app.get("/generator/{name}")
async def generator(name: str):
    return StreamingResponse(generate(name))


@app.get("/long_generator/{name}")
@kit.route_rules(budget=SECONDS)
async def long_generator(name: str):
    return StreamingResponse(generate(name))


@app.websocket("/websocket/{name}")
@kit.route_rules(budget=SECONDS)
async def websocket(session: WebSocket, name: str):
    await session.accept()
    await uses[name]()


@app.get("/background/{name}")
@kit.route_rules(budget=SECONDS)
async def background(name: str, tasks: BackgroundTasks):
    tasks.add_task(uses[name])


@tool(timeout=SECONDS)
async def use(name: str):
    """Use a library."""
    await uses[name]()


@app.get("/tool/{name}")
async def in_a_tool(name: str, request: Request):
    async def call_it(turn, emit):
        result = await request.app.state.toolbox.run(ToolCall("c", "use", f'{{"name": "{name}"}}'))
        await emit(kit.Event("token", {"text": result.outcome}))
        return agent.Ending()

    return await agent.answer_of(call_it, "")


if os.environ["MIDDLEWARE"]:

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)


if HOST == "serve":
    app.include_router(operations.router)
    kit.protect(app, kit.rules_from_settings(), problems=True)
    sys.exit(launch(app, kit.KitSettings))
if HOST == "protect":
    kit.protect(app)
uvicorn.run(app, port=0, access_log=False)
