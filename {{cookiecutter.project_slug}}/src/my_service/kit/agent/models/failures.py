"""What a model server's error means. Each has words of its own for the same few things."""

import math
import re

from ...problems import Problem
from ...upstream.errors import UpstreamError

_TOO_LONG = re.compile(
    r"context_length_exceeded|context.{0,20}(length|window|size)|(prompt|input) is too long"
    r"|prompt_too_long|input token count|reduce the length of the messages"
    r"|too many (input )?tokens(?!.{0,12}(per|wait))",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"invalid|insufficient_quota|authenticat|permission|not_found|content.?(filter|policy)|billing"
    r"""|(code|status)\W{1,5}4(?!08|29)\d\d\b""",
    re.IGNORECASE,
)


def is_lasting(words: str) -> bool:
    """For an error inside a stream. Before the first token, any other is worth another attempt."""
    return bool(_LASTING.search(words) or _TOO_LONG.search(words))


def as_problem(error: UpstreamError) -> Problem | None:
    """Those failures about which our own caller can do something."""
    if error.status in (None, 400, 413, 422, 500) and _TOO_LONG.search(error.words):
        return Problem(400, "context_too_long", "the conversation is too long for the model")
    is_limited = error.status == 429 and "insufficient_quota" not in error.words
    if is_limited or error.retry_after:
        wait = {"retry-after": str(math.ceil(min(error.retry_after, 86400)) or 1)}
        return Problem(429 if is_limited else 503, "overloaded", str(error), wait)
    return None
