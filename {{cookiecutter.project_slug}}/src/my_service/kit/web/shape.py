"""Measure a JSON body as it arrives, before anything parses it.

Eight megabytes of `[[],[],...]` become hundreds of megabytes of objects, and the parser holds the
event loop while it builds them. These are a few passes in C over each piece.
"""

import re
from array import array
from itertools import accumulate

from ..problems import Problem

MAX_DEPTH = 128
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ESCAPED_EMOJI = re.compile(rb"\\u[dD]8")


def is_json(content_type: bytes) -> bool:
    return content_type.partition(b";")[0].strip().lower().endswith((b"/json", b"+json"))


class Shape:
    def __init__(self, max_values: float, max_depth: float = MAX_DEPTH) -> None:
        self.values = 0
        self.is_wide = False
        """Whether it has an emoji. Python then uses four bytes for every character of its text."""
        self._max_values, self._max_depth, self._depth = max_values, max_depth, 0
        self._in_string = self._after_backslash = self._is_utf_16 = False

    def feed(self, piece: bytes) -> None:
        """Raises a 413."""
        # A search for one byte is many times quicker than any other, so it comes first.
        has_escapes = b"\\" in piece
        if b"\xf0" in piece or (has_escapes and _ESCAPED_EMOJI.search(piece)):
            self.is_wide = True
        # Python's parser takes UTF-16 and UTF-32 too. Their strings cannot be found byte by byte.
        self._is_utf_16 = self._is_utf_16 or 0 in piece
        structure = piece if self._is_utf_16 else self._without_strings(piece, has_escapes)
        steps = structure.translate(_STEPS, _NOT_BRACKETS)
        opened = steps.count(1)
        self.values += opened + structure.count(b",")
        if self.values > self._max_values:
            raise _refusal(f"has more than {self._max_values} values")
        depths, limit = accumulate(array("b", steps), initial=self._depth), self._max_depth
        if self._depth + opened > limit and max(depths) > limit:
            raise _refusal(f"is nested more than {limit} deep")
        self._depth += 2 * opened - len(steps)

    def _without_strings(self, piece: bytes, has_escapes: bool) -> bytes:
        if self._after_backslash:
            piece = piece[1:]
        if has_escapes:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._after_backslash = piece.endswith(b"\\")
        parts = piece.split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)


def _refusal(fault: str) -> Problem:
    return Problem(413, "body_too_large", f"the request body {fault}")
