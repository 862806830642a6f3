"""Run a command, and restart it when the source or `.env` changes."""

import shlex
import sys
from pathlib import Path

import watchfiles


def matters(change: watchfiles.Change, name: str) -> bool:
    path = Path(name)
    watched = path == Path.cwd() / ".env" or path.is_relative_to(Path.cwd() / "src")
    return watched and watchfiles.DefaultFilter()(change, name)


if __name__ == "__main__":
    # The folder and not the file: editors save by renaming, which ends a watch on a file.
    watchfiles.run_process(
        Path.cwd(), target=shlex.join(sys.argv[1:]), target_type="command", watch_filter=matters
    )
