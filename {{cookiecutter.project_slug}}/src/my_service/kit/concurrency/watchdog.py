"""The last resort of shutdown: say what is stuck, and end the process.

No timeout inside the event loop can stop a task that swallows cancellation or blocks the loop.
"""

import faulthandler
import gc
import math
import os
import queue
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from types import CoroutineType
from typing import Any

_STDERR = 2


class Watchdog:
    def __init__(self) -> None:
        self._due = math.inf
        # Unlike a lock or a new thread, SimpleQueue is safe to use from a signal handler.
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def arm(self, seconds: float) -> None:
        """End the process with status 1, less than a second after `seconds` have passed."""
        due = time.monotonic() + seconds + 0.5
        if due < self._due:
            self._due = due
            self._changes.put(None)
            # Our own thread needs the GIL. faulthandler's timer does not, so it also ends a process
            # that is stuck in C code.
            faulthandler.dump_traceback_later(seconds + 0.85, exit=True, file=_STDERR)

    def _watch(self) -> None:
        self._changes.get()
        while (left := self._due - time.monotonic()) > 0:
            with suppress(queue.Empty):
                self._changes.get(timeout=left)
        # Report from another thread. If stderr is a full pipe, writing to it blocks for ever.
        reporter = threading.Thread(target=_report, daemon=True)
        reporter.start()
        reporter.join(0.25)
        os._exit(1)


def _report() -> None:
    os.write(_STDERR, b"Shutdown is stuck. These threads and tasks are still running:\n")
    faulthandler.dump_traceback(_STDERR)
    # The loop may be blocked, so it cannot be asked for its tasks.
    alive = [each for each in gc.get_objects() if type(each) is CoroutineType and each.cr_frame]
    awaited = {id(each.cr_await) for each in alive}
    stacks = Counter(_stack(each) for each in alive if id(each) not in awaited)
    for stack, count in stacks.items():
        os.write(_STDERR, f"\n{count} task(s) at:\n{stack}".encode())


def _stack(coroutine: Any) -> str:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames)).format())
