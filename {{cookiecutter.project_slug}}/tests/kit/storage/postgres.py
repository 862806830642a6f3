"""A throwaway PostgreSQL server on loopback."""

import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from ..support.service import accepts_connections, free_port
from ..support.waiting import eventually


def find_programs():
    found = shutil.which("pg_ctl") or max(
        glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None
    )
    return found and Path(found).parent


class Postgres:
    def __enter__(self):
        self._folder, self._port, self._names = tempfile.mkdtemp(), free_port(), itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-locale", "-N"
        )
        self._start()
        return self

    def __exit__(self, *_):
        self._run("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self._folder)

    def create_database(self):
        name = f"test{next(self._names)}"
        self._execute(f"CREATE DATABASE {name}")
        return f"postgresql://test@127.0.0.1:{self._port}/{name}"

    @contextmanager
    def read_only(self):
        self._execute(
            "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()"
        )
        try:
            yield
        finally:
            self._execute("ALTER SYSTEM RESET ALL", "SELECT pg_reload_conf()")

    @contextmanager
    def stopped(self):
        self._run("pg_ctl", "stop", "--mode=fast")
        try:
            yield
        finally:
            self._start()

    def _execute(self, *statements):
        url = f"postgresql://test@127.0.0.1:{self._port}/postgres"
        with psycopg.connect(url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def _start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -F"
        self._run("pg_ctl", "start", f"--log={self._folder}/log", "-o", options)

    def _run(self, program, *arguments):
        command = [find_programs() / program, f"--pgdata={self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, capture_output=True)


@contextmanager
def bouncer(url, mode):
    """Yields the URL of the same database through PgBouncer."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    behind, port = urlsplit(url).port, free_port()
    options = f"listen_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_type=any"
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        config.write(f"[databases]\n*=host=127.0.0.1 port={behind} user=test\n[pgbouncer]\n")
        config.write(f"{options}\npool_mode={mode}\ndefault_pool_size=25\n")
        config.flush()
        os.chmod(config.name, 0o644)
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "-q", config.name], user=user) as process:
            try:
                eventually(lambda: accepts_connections(port))
                yield url.replace(f":{behind}/", f":{port}/")
            finally:
                process.kill()
