import time
from contextlib import contextmanager

import psutil

# What a busy machine may add to a deadline. Drills use the next-longer deadline as the contrast.
SLACK = 1.0


def eventually(condition, timeout=15):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@contextmanager
def takes(seconds):
    """The block must last this long, and not much longer."""
    began = time.monotonic()
    yield
    assert seconds - 0.02 <= time.monotonic() - began <= seconds + SLACK


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
