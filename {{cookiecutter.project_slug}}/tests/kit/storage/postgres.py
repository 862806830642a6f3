"""A throwaway PostgreSQL server on loopback."""

import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from ..support.service import free_port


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
