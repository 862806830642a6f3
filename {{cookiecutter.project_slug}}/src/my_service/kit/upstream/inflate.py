"""Inflate a compressed body a little at a time: a megabyte on the wire can hold a gigabyte."""

import zlib

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_OUTPUT_STEP = 65536
# zlib copies the unused input at the end of each member, and a body can hold thousands.
_INPUT_STEP = 16384


class Inflater:
    """Its methods raise `zlib.error` for a body that is damaged or cut short."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = memoryview(b"")
        self._began = False

    def feed(self, data: bytes) -> None:
        """Call it only when `read` has nothing left."""
        self._input, self._began = memoryview(data), True

    def read(self) -> bytes:
        """The next piece, or nothing if more input is needed."""
        while True:
            if self._member.eof:
                if not self._input:
                    return b""
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)  # gzip files can be joined.
            given = self._input[:_INPUT_STEP]
            data = self._member.decompress(given, _OUTPUT_STEP)
            member = self._member
            left_over = member.unused_data if member.eof else member.unconsumed_tail
            self._input = self._input[len(given) - len(left_over) :]
            if data or not self._input:
                return data

    def finish(self) -> None:
        if self._began and not self._member.eof:
            raise zlib.error("the compressed body is cut short")
