"""The commands: `serve` and `demo`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from . import NAME, __version__


def main(arguments: Sequence[str] | None = None) -> None:
    # Until there is something to drain. As PID 1, a signal with no handler is ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))

    parser = argparse.ArgumentParser(
        prog=NAME, epilog="Settings come from APP_* variables or .env: see .env.example."
    )
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("serve", help="run the service")
    commands.add_parser("demo", help="run it against scripted upstreams, with no set-up")
    command = parser.parse_args(arguments).command

    from .kit.runtime.launch import (
        launch,  # Most of the start-up time, so it comes after the handlers.
    )

    sys.exit(launch(demo=command == "demo"))


if __name__ == "__main__":
    main()
