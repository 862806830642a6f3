import threading

import anyio
import pytest

from my_service.kit import CallTimeout, call_timeout
from my_service.kit.concurrency.threads import BoundedThreads

from ..support.waiting import takes


@pytest.mark.anyio
async def test_a_timeout_is_on_time_and_threads_that_are_left_behind_still_count():
    threads, started, go = BoundedThreads(2), [], threading.Event()
    try:
        for _ in range(4):
            with takes(0.1), pytest.raises(CallTimeout), call_timeout(0.1, "it"):
                await threads.run(lambda: (started.append(1), go.wait()))
    finally:
        go.set()
    assert await threads.run(lambda: "room again") == "room again"
    await anyio.sleep(0.1)
    assert len(started) == 2
