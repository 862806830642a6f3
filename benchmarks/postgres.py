"""A PostgreSQL server with its default settings, for one measurement."""

import glob
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

PG_CTL = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default="")


@contextmanager
def postgres(port: int) -> Iterator[str]:
    user = None if os.geteuid() else "nobody"

    def control(*arguments: str) -> None:
        command = [PG_CTL, "--silent", "--pgdata=data", "--log=log", *arguments]
        subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    with TemporaryDirectory() as folder:
        shutil.chown(folder, user or os.geteuid())
        control("initdb", "-o", "-U bench -A trust -E UTF8 --no-locale --no-sync")
        control("start", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"
        finally:
            control("stop", "--mode=immediate")
