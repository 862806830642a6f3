"""Real servers on loopback, and what each of them says that its clients are holding."""

import asyncio
import glob
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import httpx
import nats
import psycopg
import redis

from ..support import eventually, program

ON_POSTGRES = ["sqlalchemy_asyncpg", "sqlalchemy_psycopg", "asyncpg_pool", "psycopg_pool"]
OTHERS = ["redis_lock", "redis_pubsub", "grpc_call", "aiohttp_call", "nats_message", "langgraph"]
LIBRARIES = ON_POSTGRES + OTHERS
MESSAGES = 40


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(*command, is_ready, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], **quiet, **options) as process:

        def answers():
            assert process.poll() is None, f"{command[0]} has exited"
            with suppress(psycopg.OperationalError, redis.ConnectionError, httpx.TransportError):
                return is_ready()

        try:
            eventually(answers)
            yield
        finally:
            process.terminate()


class Servers(ExitStack):
    def start(self):
        self.env, self._open, self._lock = {}, Counter(), threading.Lock()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._start_postgres()
        self._start_redis()
        self._start_nats()
        self._start_grpc()
        self._start_http()

    def _start_postgres(self):
        server = Path(program("postgres", *glob.glob("/usr/lib/postgresql/*/bin/postgres")))
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if user:
            shutil.chown(self._folder, user)
        data, port, as_user = (
            self._folder / "data",
            free_port(),
            {"user": user, "cwd": self._folder},
        )
        initdb = [server.resolve().with_name("initdb"), data, "-U", "test", "--auth=trust", "-N"]
        subprocess.run([*initdb, "-E", "UTF8"], check=True, capture_output=True, **as_user)
        self.env["POSTGRES_URL"] = f"postgresql://test@127.0.0.1:{port}/postgres"
        options = ["-D", data, "-h", "127.0.0.1", "-p", port, "-k", self._folder, "-F"]
        ready = lambda: self._sql("SELECT 1")  # noqa: E731
        self.enter_context(started(server, *options, is_ready=ready, **as_user))
        self.callback(self._end_sessions)

    def _sql(self, query):
        with psycopg.connect(self.env["POSTGRES_URL"], autocommit=True) as connection:
            return connection.execute(query).fetchall()

    _SESSIONS = "pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"

    def _end_sessions(self):
        self._sql(f"SELECT pg_terminate_backend(pid) FROM {self._SESSIONS}")

    def _start_redis(self):
        port = free_port()
        self.env["REDIS_URL"] = f"redis://127.0.0.1:{port}"
        self._redis = self.enter_context(redis.from_url(self.env["REDIS_URL"]))
        options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self._folder]
        self.enter_context(started(program("redis-server"), *options, is_ready=self._redis.ping))

    def _start_nats(self):
        port, monitor = free_port(), free_port()
        self.env["NATS_URL"] = f"nats://127.0.0.1:{port}"
        client = httpx.Client(base_url=f"http://127.0.0.1:{monitor}", trust_env=False)
        self._monitor = self.enter_context(client)
        options = ["-a", "127.0.0.1", "-p", port, "-m", monitor, "-js", "-sd", self._folder]
        ready = lambda: client.get("/healthz").is_success  # noqa: E731
        server = program("nats-server", "/usr/sbin/nats-server")
        self.enter_context(started(server, *options, is_ready=ready))

    def _on_jetstream(self, fn):
        async def main():
            async with await nats.connect(self.env["NATS_URL"]) as broker:
                return await fn(broker.jetstream())

        with ThreadPoolExecutor(1) as thread:  # The browser tests leave a loop in this one.
            return thread.submit(asyncio.run, main()).result()

    @contextmanager
    def _counted(self, name):
        with self._lock:
            self._open[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._open[name] -= 1

    def _start_grpc(self):
        def wait(request, context):
            ended = threading.Event()
            if context.add_callback(ended.set):
                with self._counted("grpc_call"):
                    ended.wait(60)
            return b""

        methods = {"Wait": grpc.unary_unary_rpc_method_handler(wait)}
        handlers = [grpc.method_handlers_generic_handler("drill.Slow", methods)]
        server = grpc.server(ThreadPoolExecutor(50), handlers)
        self.env["GRPC_ADDRESS"] = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.callback(server.stop, 0)

    def _start_http(self):
        def never_answer(connection, *_):
            with suppress(OSError, IndexError):
                name = connection.recv(65536).split()[1][1:].decode()
                with self._counted(name):
                    connection.recv(1)

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads, request_queue_size = True, 128

        server = self.enter_context(Server(("127.0.0.1", 0), never_answer))
        self.env["HTTP_URL"] = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)

    def reset(self):
        """Drop whatever an earlier process left."""
        self._end_sessions()
        self._redis.flushall()
        self.refill_the_queue()
        eventually(lambda: not self.held())

    def refill_the_queue(self):
        async def refill(stream):
            with suppress(nats.js.errors.NotFoundError):
                await stream.delete_stream("jobs")
            await stream.add_stream(name="jobs", subjects=["jobs"], storage="memory")
            await stream.add_consumer("jobs", durable_name="worker", ack_wait=120)
            for _ in range(MESSAGES):
                await stream.publish("jobs", b"")

        self._on_jetstream(refill)

    def unanswered_messages(self):
        """Those that another worker cannot have, because they were neither acked nor nacked."""

        async def take_all(stream):
            subscription, taken = await stream.pull_subscribe_bind("worker", "jobs"), 0
            with suppress(TimeoutError):
                while taken < MESSAGES:
                    taken += len(await subscription.fetch(MESSAGES - taken, timeout=2))
            return taken

        return MESSAGES - self._on_jetstream(take_all)

    def held(self):
        """By library: queries and transactions, locks, subscriptions, and calls in progress."""
        busy = self._sql(f"SELECT query FROM {self._SESSIONS} AND state <> 'idle'")
        held = Counter(query.rpartition("-- ")[2] for (query,) in busy)
        held["redis_lock"] = len(self._redis.keys("lock:*"))
        held["redis_pubsub"] = self._redis.pubsub_numsub("news")[0][1]
        clients = self._monitor.get("/connz?subs=1").json()["connections"]
        subjects = [subject for each in clients for subject in each.get("subscriptions_list", ())]
        held["nats_message"] = sum(not subject.endswith("*") for subject in subjects)
        with self._lock:
            return dict(held + self._open)
