"""Drive many operations with a counted side effect, while clients leave and replicas restart.

Each operation has a number, and its side effect is a charge for that number at the upstream.
"""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from .service import raw_request
from .upstream import quick_source
from .waiting import eventually

OPERATIONS = int(os.environ.get("LEDGER_OPERATIONS", "1000"))
CLIENTS = 16
# Long enough for a departure or a signal to land in the middle of one.
CHARGE_SECONDS = 0.06


class Ledger:
    """`start()` starts a replica. Clients use the newest, as a load balancer would."""

    def __init__(self, upstream, start):
        self.charges, self.keys = Counter(), {}
        self.confirmed = set()
        """The operations whose client was told that they had succeeded."""
        self.replicas = [start()]
        self._start, self._counting = start, threading.Lock()
        self.http = httpx.Client(timeout=20, trust_env=False, verify=False)
        upstream.scripts["/docs/charge"] = self._charge

    def _charge(self, call):
        with self._counting:
            self.charges[call.json] += 1
        self.keys[call.json] = call.headers.get("idempotency-key")
        call.pause(random.Random(call.json).uniform(0, CHARGE_SECONDS))
        quick_source(call)

    @property
    def url(self):
        return self.replicas[-1].url

    def run(self, operate, *, restarts=6, crashes=False):
        """Call `operate(number, generator)` for each operation, with restarts spread among them."""
        done = []

        def one(number):
            with suppress(httpx.TransportError, ConnectionError):  # Its replica had just stopped.
                operate(number, random.Random(number))
            done.append(number)

        restarts *= max(1, OPERATIONS // 4000)
        with self.http, ThreadPoolExecutor(CLIENTS) as clients:
            pending = [clients.submit(one, number) for number in range(OPERATIONS)]
            for restart in range(1, restarts + 1):
                share = OPERATIONS * restart // (restarts + 2)
                eventually(lambda n=share: len(done) >= n or all(f.done() for f in pending), 600)
                old = self.replicas[-1]
                self.replicas.append(self._start())
                if crashes and restart % 2:
                    old.kill()
                else:
                    old.signal()
                    assert old.wait(60) == 0
            for each in pending:
                each.result()

    def post(self, path, body, number, generator, **headers):
        """Send it as one of three clients: one that waits, one with a deadline, one that leaves."""
        patience = generator.uniform(0.001, 3 * CHARGE_SECONDS)
        manner = generator.choice(["waits", "deadline", "leaves"])
        if manner == "leaves":
            with self.replicas[-1].connect(raw_request(path, body, **headers)):
                time.sleep(patience)
            return
        if manner == "deadline":
            headers["x-request-timeout-ms"] = str(round(patience * 1000))
        response = self.http.post(self.url + path, json=body, headers=headers)
        if response.is_success and "event: error" not in response.text:
            self.confirmed.add(number)

    def stop(self):
        self.replicas[-1].signal()
        assert self.replicas[-1].wait(60) == 0

    def lines(self, event):
        return [line for replica in self.replicas for line in replica.lines(event)]

    def assert_balanced(self, recorded):
        """No charge happened twice, each has its record, and no success was made up."""
        print(f"{len(self.charges)} charges, {len(self.confirmed)} confirmed to their clients")
        assert [number for number, count in self.charges.items() if count > 1] == []
        assert set(self.charges) - set(recorded) == set()
        assert self.confirmed - set(self.charges) == set()
        assert len(self.confirmed) > OPERATIONS / 20
