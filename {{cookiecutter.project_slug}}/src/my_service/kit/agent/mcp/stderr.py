"""Log what a stdio server writes to its stderr, without the secrets that it was given.

Left on the service's own stderr, its text could leak a token or pass for one of our log lines.
"""

import logging
import os
import threading
from typing import TextIO

from ...upstream.errors import scrub, secrets_in
from .config import ServerConfig

log = logging.getLogger(__name__)

_LONGEST_LINE = 65536


def open_stderr(server: str, config: ServerConfig) -> TextIO:
    """Return the file for the server to write to. Close it once the server has ended. It blocks."""
    read_end, write_end = os.pipe()
    arguments = [each.rpartition("=")[2] for each in config.args]  # As in --token=VALUE.
    values = config.environment().values()
    secrets = [*secrets_in(values), *arguments]
    sent = "\n".join([*values, *config.args]).encode(errors="replace")

    def relay() -> None:
        with open(read_end, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                if text := scrub(line.rstrip(), secrets=secrets, sent=sent):
                    log.info("MCP server output", extra={"server": server, "text": text})

    threading.Thread(target=relay, name=f"stderr of {server}", daemon=True).start()
    return open(write_end, "w", encoding="utf-8")
