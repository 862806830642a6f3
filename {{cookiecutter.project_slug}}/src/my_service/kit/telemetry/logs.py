"""Structured logs on stderr: readable on a terminal, JSON otherwise, libraries included."""

import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from pydantic_core import to_json
from structlog.typing import EventDict, Processor

from ..context import request_id

_STDERR = 2
_BACKLOG = 10_000


class _Sink(logging.Handler):
    """Writes from a thread and drops lines when full, so a blocked pipe cannot block the loop."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def msg(self, line: str) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(line)
        else:
            self.dropped += 1

    debug = info = warning = error = critical = msg

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.msg(self.format(record))
        except Exception:
            self.handleError(record)

    @contextmanager
    def running(self, gather_for: float = 0.02) -> Iterator[None]:
        """Take the root logger's records, and write them out, for the length of the block.

        After each write, further lines wait `gather_for` seconds so that they can share one.
        """
        # The thread is made here and not at import. On Python 3.13.0, one that was made before
        # a fork cannot be started after it.
        writer = threading.Thread(target=self._write, args=[gather_for], name="logs", daemon=True)
        writer.start()
        logging.root.addHandler(self)
        try:
            yield
        finally:
            logging.root.removeHandler(self)
            self._lines.put(None)
            writer.join(0.3)

    def _write(self, gather_for: float) -> None:
        while True:
            lines = [self._lines.get()]
            lines += (self._lines.get() for _ in range(self._lines.qsize()))
            data = "".join(f"{line}\n" for line in lines if line).encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    data = data[os.write(_STDERR, data) :]
            if None in lines:
                return
            # Let lines gather. Waking for each one would take the GIL from the event loop each
            # time.
            time.sleep(gather_for)


sink = _Sink()


def _add_request_id(logger: object, method: str, event: EventDict) -> EventDict:
    if identifier := request_id.get():
        event["request_id"] = identifier
    return event


def _escape(logger: object, method: str, event: EventDict) -> EventDict:
    """Quote control characters. On a terminal, a line break in a value could forge a log line."""
    for key, value in event.items():
        if isinstance(value, str) and not value.isprintable() and key not in ("stack", "exception"):
            event[key] = repr(value)
    return event


def _as_json(logger: object, method: str, event: EventDict) -> str:
    try:
        return to_json(event, fallback=repr).decode()
    except ValueError:  # A lone surrogate, or bytes that are not text.
        return to_json({key: ascii(value) for key, value in event.items()}).decode()


def configure_logs(level: str) -> None:
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_request_id,
        structlog.processors.format_exc_info,  # Without local variables, which hold secrets.
    ]
    render: list[Any] = [_as_json]
    if os.isatty(_STDERR):
        plain = structlog.dev.plain_traceback
        render = [_escape, structlog.dev.ConsoleRenderer(exception_formatter=plain)]
    structlog.configure(
        processors=[*common, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: sink,
        cache_logger_on_first_use=True,
    )
    formatter = structlog.stdlib.ProcessorFormatter
    sink.setFormatter(
        formatter(
            foreign_pre_chain=[
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(),
                *common,
            ],
            processors=[formatter.remove_processors_meta, *render],
        )
    )
    # Libraries log URLs, headers and bodies below WARNING, so only our own level is lowered.
    logging.getLogger(__name__.partition(".")[0]).setLevel(level.upper())
