"""Run a command, and kill its whole process group once our stdin is closed.

That happens however the service ends, `kill -9` included. The SDK alone takes four seconds over
a server that ignores it, and leaves the children of one that exits. Run as a script, POSIX only.
"""

import os
import select
import signal
import subprocess
import sys
import time

assert sys.platform != "win32"

_GRACE = 0.25


def main(command: list[str]) -> None:
    server = subprocess.Popen(command)
    os.close(sys.stdout.fileno())  # So that the service sees the end of it when the server dies.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stdin = select.poll()
    stdin.register(sys.stdin.fileno(), select.POLLHUP)
    while server.poll() is None and not stdin.poll(200):
        pass
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + _GRACE
        while server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        os.killpg(os.getpid(), number)  # The SDK made this process the leader of a new group.


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot start the MCP server {sys.argv[1]}: {error.strerror}")
