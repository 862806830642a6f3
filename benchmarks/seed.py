"""Fill a SQLite database with conversations of five turns each."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

TURNS = 5


def conversation_id(number: int) -> str:
    return f"{number:032x}"


def seed(database: Path, count: int) -> None:
    if not count:
        return
    asked, replies = (
        json.dumps([{"role": role, "content": "lorem ipsum " * 10}])
        for role in ("user", "assistant")
    )
    identifiers = [conversation_id(number) for number in range(count)]
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.executemany(
            "INSERT INTO conversations (id, owner, turns, size) VALUES (?, '', ?, 0)",
            ((identifier, TURNS) for identifier in identifiers),
        )
        connection.executemany(
            "INSERT INTO turns (conversation_id, position, asked, replies) VALUES (?, ?, ?, ?)",
            ((each, turn + 1, asked, replies) for each in identifiers for turn in range(TURNS)),
        )
