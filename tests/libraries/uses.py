"""Each library as its own documentation uses it, with no shield and nothing from the kit.

Each function holds something on a server, and then waits for far longer than any drill lasts.
"""

import asyncio
import os
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypedDict

import aiohttp
import asyncpg
import grpc
import nats
import redis.asyncio
from langgraph.graph import START, StateGraph
from psycopg_pool import AsyncConnectionPool
from sqlalchemy import text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

# psycopg, if cancelled during its BEGIN, still sends the query and later just hangs up. That takes
# a request which has only just left the pool's queue. So either there is no queue, or PostgreSQL is
# told to look out for clients that have gone.
PSYCOPG_QUEUES = "PGOPTIONS" in os.environ
POOLS = {"asyncpg": 5, "psycopg": 5 if PSYCOPG_QUEUES else 20}
QUERY = "SELECT pg_sleep(60) -- {}"


class State(TypedDict):
    pass


@asynccontextmanager
async def open_libraries():
    """Yields each function by its name."""
    postgres, http_url = os.environ["POSTGRES_URL"], os.environ["HTTP_URL"]
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context

        async def sqlalchemy_on(driver):
            url = postgres.replace("postgresql", f"postgresql+{driver}", 1)
            engine = create_async_engine(url, pool_size=POOLS[driver], max_overflow=0)
            stack.push_async_callback(engine.dispose)
            async with AsyncExitStack() as warming:
                for _ in range(POOLS[driver]):
                    await warming.enter_async_context(engine.connect())
            sessions = async_sessionmaker(engine)

            async def use():
                async with sessions() as session, session.begin():
                    await session.execute(text(QUERY.format(f"sqlalchemy_{driver}")))

            return use

        size = POOLS["asyncpg"]
        asyncpgs = await enter(asyncpg.create_pool(postgres, min_size=size, max_size=size))
        psycopgs = await enter(AsyncConnectionPool(postgres, min_size=POOLS["psycopg"], open=False))
        await psycopgs.wait()
        cache = await enter(redis.asyncio.from_url(os.environ["REDIS_URL"]))
        channel = await enter(grpc.aio.insecure_channel(os.environ["GRPC_ADDRESS"]))
        http = await enter(aiohttp.ClientSession())
        broker = await enter(await nats.connect(os.environ["NATS_URL"]))

        async def asyncpg_pool():
            async with asyncpgs.acquire() as connection, connection.transaction():
                await connection.execute(QUERY.format("asyncpg_pool"))

        async def psycopg_pool():
            async with psycopgs.connection() as connection:
                await connection.execute(QUERY.format("psycopg_pool"))

        async def redis_lock():
            async with cache.lock(f"lock:{uuid.uuid4()}", timeout=120):
                await asyncio.sleep(60)

        async def redis_pubsub():
            async with cache.pubsub() as subscription:
                await subscription.subscribe("news")
                async for _ in subscription.listen():
                    pass

        async def grpc_call():
            await channel.unary_unary("/drill.Slow/Wait")(b"")

        async def aiohttp_call(path="aiohttp_call"):
            async with http.get(f"{http_url}/{path}") as reply:
                await reply.read()

        async def nats_message():
            subscription = await broker.jetstream().pull_subscribe_bind("worker", "jobs")
            try:
                [message] = await subscription.fetch(timeout=30)
                try:
                    await asyncio.sleep(60)
                except BaseException:
                    await message.nak()
                    await broker.flush()
                    raise
            finally:
                await subscription.unsubscribe()

        async def call_a_model(state):
            await aiohttp_call("langgraph")

        builder = StateGraph(State).add_node("one", call_a_model).add_node("two", call_a_model)
        graph = builder.add_edge(START, "one").add_edge(START, "two").compile()

        async def langgraph():
            async for _ in graph.astream({}, stream_mode="messages"):
                pass

        plain = [asyncpg_pool, psycopg_pool, redis_lock, redis_pubsub, grpc_call, aiohttp_call]
        yield {
            "sqlalchemy_asyncpg": await sqlalchemy_on("asyncpg"),
            "sqlalchemy_psycopg": await sqlalchemy_on("psycopg"),
            **{use.__name__: use for use in [*plain, nats_message, langgraph]},
        }
