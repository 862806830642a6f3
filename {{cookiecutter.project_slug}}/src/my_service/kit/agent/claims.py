"""Remember which keyed chats have started a side effect, for a service with no database.

Their journals are in one process's memory. This file outlives the process, and all processes on
the machine share it. It holds only hashes, so it can refuse a repeat, but not replay it.
"""

import logging
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import anyio

from ..problems import Problem
from .shelf import KEPT_FOR

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE IF NOT EXISTS claims (job TEXT PRIMARY KEY, holder TEXT, expires REAL);
CREATE INDEX IF NOT EXISTS claims_by_age ON claims (expires);
"""


async def claim(folder: Path | None, job: str, holder: str) -> bool:
    """Whether the job is this holder's. The first to ask has it for a day. Raises a 503."""
    try:
        return await anyio.to_thread.run_sync(_claim, folder, job, holder)
    except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: there is no home.
        log.error("cannot record a side effect: APP_STATE_DIR must be a writable folder: %s", error)
        raise Problem(503, "unavailable", "a side effect could not be recorded") from None


def _claim(folder: Path | None, job: str, holder: str) -> bool:
    if folder is None:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        folder = Path(state, __name__.partition(".")[0])
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "claims.db")) as file, file:
        file.executescript(_SCHEMA)
        now = time.time()
        file.execute("DELETE FROM claims WHERE expires < ?", [now])
        file.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?)", [job, holder, now + KEPT_FOR])
        [first] = file.execute("SELECT holder FROM claims WHERE job = ?", [job]).fetchone()
    return bool(first == holder)
