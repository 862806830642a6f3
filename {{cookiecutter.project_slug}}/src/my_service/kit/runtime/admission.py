"""Once the caller is known: its share of the requests in flight, and of the memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..concurrency.memory import Account, Memory
from ..concurrency.shares import RATIO, Shares
from ..web.exchange import Exchange
from ..web.rules import Visit, rules_of_route
from ..web.shape import Shape, is_json
from .settings import KitSettings

# What a body costs at its peak: in pieces, joined, decoded, parsed, checked, and sent on.
_COPIES_OF_JSON, _COPIES_OF_WIDE_JSON, _COPIES_OF_BYTES = 6, 14, 2
_BYTES_PER_VALUE = 300
# One caller leaves a fifth. With the default limits, that is room for the largest body.
_RATIO_FOR_MEMORY = 4


class Admission:
    def __init__(self, settings: KitSettings) -> None:
        contested = settings.has_several_callers
        self.requests = Shares(settings.max_requests, "requests in flight", contested * RATIO)
        self.memory = Memory(settings.max_held_bytes, "memory", contested * _RATIO_FOR_MEMORY)
        self._max_bytes, self._max_values = settings.max_body_bytes, settings.max_body_values

    @contextmanager
    def __call__(self, visit: Visit, max_body_bytes: float) -> Iterator[None]:
        """Raises `Overloaded`."""
        caller, exchange = visit.caller, visit if isinstance(visit, Exchange) else None
        self.requests.check(caller, 1)
        self.memory.check(caller, 0)
        self.requests.add(caller, 1)
        try:
            with Account(
                self.memory, caller, lambda: bool(exchange and exchange.departure.safe_to_cancel)
            ) as account:
                if exchange is not None and exchange.has_body:
                    self._watch_body(exchange, account, self._streams(exchange, max_body_bytes))
                yield
        finally:
            self.requests.add(caller, -1)

    def _streams(self, exchange: Exchange, max_body_bytes: float) -> bool:
        """A route that raises its limit is taken to stream, unless FastAPI parses its JSON."""
        if max_body_bytes <= self._max_bytes:
            return False
        has_json = is_json(exchange.headers.get(b"content-type", b""))
        return not (has_json and rules_of_route(exchange.departure.unrouted).has_body_parameter)

    def _watch_body(self, exchange: Exchange, account: Account, streams: bool) -> None:
        """Of a body that streams, only what is unread counts."""
        length = exchange.headers.get(b"content-length", b"")
        announced = int(length) if length.isdigit() and not streams else 0
        is_parsed = is_json(exchange.headers.get(b"content-type", b"")) and not streams
        shape = Shape(self._max_values)

        def watch(piece: bytes, so_far: int, unread: int) -> None:
            copies = _COPIES_OF_BYTES
            if is_parsed:
                shape.feed(piece)
                copies = _COPIES_OF_WIDE_JSON if shape.is_wide else _COPIES_OF_JSON
            size = unread if streams else max(announced, so_far)
            account.hold("body", size * copies + shape.values * _BYTES_PER_VALUE, may_refuse=True)

        if announced > 4096:  # So that it is refused before it is sent.
            watch(b"", 0, 0)
        exchange.upload.watch = watch
