"""Cancel a scenario at every point where it can be cancelled, and check what is left.

    async def scenario(leases):
        with leases.hold():
            return await my_code()

    def test_my_code_survives_any_cancellation(backend):
        sweep(scenario, backend, expect="its result")

It cancels as the service does: on asyncio once, with a grace. That one cancellation also lands in
each await of the cleanup itself.

The clock is virtual, so the scenario must not use real sockets, threads or processes. trio
shuffles tasks that are ready together, so there each sweep tries a different interleaving.
"""

import asyncio
import itertools
import selectors
from contextlib import contextmanager

import anyio
import trio.testing

from my_service.kit.concurrency.grace import cancel_once


class Leases:
    """Stands in for connections, locks and the like. All must be back after each run."""

    def __init__(self):
        self.held = 0
        self._shared = None

    async def acquire(self):
        await anyio.lowlevel.checkpoint()
        self.held += 1

    async def release(self):
        await anyio.sleep(0.01)  # Like a real close, it does not happen if it is cancelled.
        self.held -= 1

    @contextmanager
    def hold(self):
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1

    def shared(self, create):
        """One object for the cancelled run and the run after it: a pool, say."""
        self._shared = self._shared or create()
        return self._shared


class _Trigger(trio.abc.Instrument):
    def __init__(self, step):
        self.steps_left, self.scope, self.fired_at = step, None, None

    def step(self, clock):
        if self.scope is not None:
            self.steps_left -= 1
            if self.steps_left == 0:
                self.fired_at = clock()
                self.scope.cancel()

    def before_task_step(self, task):
        self.step(trio.current_time)

    after_task_step = before_task_step  # So that a task is also cancelled while it waits.


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, trigger):
        self.now, self.trigger, loop = 0.0, trigger, self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "deadlock: no task can ever run again"
                loop.now += timeout
                return super().select(0)

        super().__init__(Selector())

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        return super().call_soon(self._step, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        return super().call_at(when, self._step, callback, *args, context=context)

    def _step(self, callback, *args):
        self.trigger.step(self.time)
        callback(*args)


def run_virtually(fn, backend, trigger=None):
    """Run `fn` on a clock that jumps ahead whenever every task is waiting."""
    trigger = trigger or _Trigger(0)
    options = {"loop_factory": lambda: _VirtualLoop(trigger)}
    if backend == "trio":
        options = {"clock": trio.testing.MockClock(autojump_threshold=0), "instruments": [trigger]}
    return anyio.run(fn, backend=backend, backend_options=options)


def sweep(scenario, backend, *, expect, cleanup_bound=1):
    """`expect` is what an uncancelled run returns, or the type of error that it raises."""

    async def outcome(leases):
        try:
            return await scenario(leases)
        except Exception as error:
            if type(error) is not expect:
                raise
            return expect

    async def trial():
        # trio's own start-up steps come in random order, and would shift the count between runs.
        await anyio.wait_all_tasks_blocked()
        leases, tasks, where = Leases(), len(anyio.get_running_tasks()), f"(step {step})"
        trigger.scope = anyio.CancelScope()
        with cancel_once(trigger.scope):
            assert await outcome(leases) == expect, f"wrong outcome {where}"
        trigger.scope = None
        if trigger.fired_at is not None:
            took = anyio.current_time() - trigger.fired_at
            assert took <= cleanup_bound + 1e-6, f"cleanup overran {where}"
        assert len(anyio.get_running_tasks()) == tasks, f"a task was left {where}"
        assert leases.held == 0, f"a lease was left {where}"
        with anyio.fail_after(3600):
            assert await outcome(leases) == expect, f"the next run failed {where}"

    for step in itertools.count(1):
        trigger = _Trigger(step)
        run_virtually(trial, backend, trigger)
        if trigger.fired_at is None:
            assert step > 1, "the scenario has no cancellation point"
            return
