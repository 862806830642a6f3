"""Run a command, and kill it and all that it has started once our stdin is closed.

That happens however the service ends, `kill -9` included. The SDK alone takes four seconds over
a server that ignores it, and leaves the children of one that exits. Run as a script, POSIX only.
"""

import ctypes
import glob
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

assert sys.platform != "win32"

_GRACE = 0.25
_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> None:
    if sys.platform == "linux":
        # Orphans then become our children, so even one that has left our group can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    server = subprocess.Popen(command)
    os.close(sys.stdout.fileno())  # So that the service sees the end of it when the server dies.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stdin = select.poll()
    stdin.register(sys.stdin.fileno(), select.POLLHUP)
    while server.pid not in _reap() and not stdin.poll(200):
        pass
    _wait_for_children()
    os.killpg(os.getpid(), signal.SIGTERM)  # The SDK made this process the leader of a new group.
    _wait_for_children()
    _wait_for_children(meanwhile=_kill_descendants)
    os.killpg(os.getpid(), signal.SIGKILL)


def _wait_for_children(meanwhile: Callable[[], None] = lambda: None) -> None:
    deadline = time.monotonic() + _GRACE
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                meanwhile()
                time.sleep(0.01)


def _reap() -> list[int]:
    ended = []
    with suppress(ChildProcessError):
        while child := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(child)
    return ended


def _kill_descendants() -> None:
    """It finds none on a system that has no /proc."""
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with suppress(OSError, IndexError), open(path, "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.split("/")[2]))
    found = [os.getpid()]
    for process in found:
        found += children.get(process, ())
    for process in found[1:]:
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot start the MCP server {sys.argv[1]}: {error.strerror}")
