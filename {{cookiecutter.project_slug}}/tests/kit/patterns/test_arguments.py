from math import nan

import pytest

from my_service.kit.concurrency.cleanup import bounded_cleanup
from my_service.kit.concurrency.deadlines import budget, call_timeout
from my_service.kit.concurrency.drain import Drain
from my_service.kit.concurrency.fanout import fan_out, fan_out_settled
from my_service.kit.concurrency.streams import open_stream
from my_service.kit.concurrency.workers import open_workers


@pytest.mark.parametrize(
    "call",
    [
        lambda: budget(nan, "x"),
        lambda: call_timeout(nan, "x"),
        lambda: bounded_cleanup(nan, "x"),
        lambda: open_stream(print, buffer=0),
        lambda: open_workers(limit=0),
        lambda: open_workers(backlog=0),
        lambda: open_workers(job_timeout=nan),
        lambda: open_workers(drain_timeout=nan),
        lambda: Drain(0),
    ],
)
def test_a_bad_argument_fails_at_the_call(call):
    with pytest.raises(ValueError, match=r"NaN|at least 1"):
        call()


@pytest.mark.anyio
@pytest.mark.parametrize("fn", [fan_out, fan_out_settled])
@pytest.mark.parametrize("limit", [0, -1, nan])
async def test_a_bad_limit_fails_even_with_no_items(fn, limit):
    with pytest.raises(ValueError, match="at least 1"):
        await fn(print, [], limit=limit)
