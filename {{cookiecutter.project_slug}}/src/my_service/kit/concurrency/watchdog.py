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
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import CoroutineType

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
    stacks = Counter(_task_stacks()).items()
    os.write(_STDERR, "".join(f"\n{count} task(s) at:\n{each}" for each, count in stacks).encode())


def _task_stacks() -> Iterator[str]:
    """The loop may be blocked, so it cannot be asked for its tasks. Or it may be spinning.

    So each coroutine is looked at once, before it moves on. No source file is read: each system
    call hands the GIL to the spinning loop, and the time would be up before the report was out.
    """
    places: dict[int, str] = {}
    awaits: dict[int, int] = {}
    for each in gc.get_objects():
        if type(each) is CoroutineType and (frame := each.cr_frame):
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            places[id(each)] = f'  File "{file}", line {frame.f_lineno} in {name}\n'
            awaits[id(each)] = id(each.cr_await)
    for each in places.keys() - awaits.values():
        stack = ""
        while each in places:
            stack, each = stack + places[each], awaits[each]
        yield stack
