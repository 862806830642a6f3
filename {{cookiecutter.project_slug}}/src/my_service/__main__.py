"""The commands: `serve` and `demo`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from . import NAME, __version__


def main(arguments: Sequence[str] | None = None) -> None:
    # Exit at once on a signal, until `launch` has something to drain and replaces these handlers.
    # Without them, a container's PID 1 would ignore the signal.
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

    # OpenTelemetry reads this when it is imported, and crashes on a wrong name. The kit checks it.
    hidden = {name: os.environ.pop(name) for name in {"OTEL_PROPAGATORS"} & os.environ.keys()}
    # These imports are most of the start-up time, so they come after the handlers.
    from .app import app
    from .kit.runtime.launch import launch
    from .settings import Settings

    os.environ.update(hidden)
    if command == "serve":
        sys.exit(launch(app, Settings))
    from .demo.practice import open_demo

    sys.exit(launch(app, Settings, open_demo(app)))


if __name__ == "__main__":
    main()
