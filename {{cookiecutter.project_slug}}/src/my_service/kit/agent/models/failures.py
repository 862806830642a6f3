"""What a model server's error means. Each has words of its own for the same few things."""

import math
import re

from ...problems import Problem
from ...upstream.errors import UpstreamError

_TOO_LONG = re.compile(
    r"context[ _-](length|window|size|limit)|(prompt|input) is too long|prompt_too_long"
    r"|input token count|reduce the length of the messages"
    r"|too many (input )?tokens(?!.{0,12}(per|wait))"
    r"|maximum (model|prompt) length|model token limit|prompt exceeds max|range of input length"
    r"|`inputs` tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_CLIENTS_PART = re.compile(
    r"(?:invalid|unsupported|not process)[ _](image|audio|pdf)"
    r"|invalid schema for (response_format)",
    re.IGNORECASE,
)
_LIMITED = re.compile(r"(code|status)\W{1,5}429\b")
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
        return Problem(400, "context_too_long", "the messages are too long for the model")
    if error.status == 400 and (part := _CLIENTS_PART.search(error.words)):
        detail = f"the model refused the request's {(part[1] or part[2]).lower()}"
        return Problem(422, "invalid_request", detail)
    is_limited = error.status == 429 or (not error.status and _LIMITED.search(error.words))
    is_limited = is_limited and "insufficient_quota" not in error.words
    if is_limited or error.retry_after:
        wait = {"retry-after": str(math.ceil(min(error.retry_after, 86400)) or 1)}
        return Problem(429 if is_limited else 503, "overloaded", str(error), wait)
    return None
