"""Run a command that really stops when it is cancelled.

`anyio.run_process` kills the child alone, and leaves whatever the child started.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import anyio
from anyio.abc import Process

from .cleanup import bounded_cleanup
from .deadlines import stop_if_late
from .unwrap import unwrap_single


async def run_killable(command: Sequence[str], stdin: bytes = b"") -> bytes:
    """Return the command's output. However this ends, its whole process group is killed.

    Raises `CalledProcessError` for a non-zero status. Windows kills only the child itself.
    """
    await stop_if_late()
    # Shield the start. If it were cancelled half-way, the process could exist without our having
    # its handle to kill it by.
    with anyio.fail_after(5, shield=True):
        process = await anyio.open_process(command, stderr=None, start_new_session=True)
    output = bytearray()
    try:
        with unwrap_single():
            async with anyio.create_task_group() as group:
                group.start_soon(_feed, process, stdin)
                if process.stdout is not None:
                    async for chunk in process.stdout:
                        output += chunk
        status = await process.wait()
    finally:
        # The group may be gone already. For a zombie, macOS raises `PermissionError`.
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        with bounded_cleanup(1, command[0]):
            await process.aclose()
    if status != 0:
        raise subprocess.CalledProcessError(status, command[0], bytes(output))
    return bytes(output)


async def _feed(process: Process, data: bytes) -> None:
    if process.stdin is not None:
        with suppress(anyio.BrokenResourceError):  # It may exit without reading everything.
            await process.stdin.send(data)
            await process.stdin.aclose()
