"""All that a service's own code needs from the kit. README.md, beside this file, is its map.

Nobody needs to edit the kit. It is the same in every project of a kind, so updates never conflict.
"""

from .concurrency.cleanup import bounded_cleanup
from .concurrency.deadlines import BudgetExceeded, CallTimeout, budget, call_timeout, time_left
from .concurrency.fanout import fan_out, fan_out_settled
from .concurrency.finishing import run_to_end
from .concurrency.native import run_native
from .concurrency.periodic import every
from .concurrency.streams import Emit, open_stream
from .concurrency.workers import open_workers
from .context import request_id
from .events import Event
from .problems import Problem, report
from .runtime.lifespan import Runtime, open_runtime
from .runtime.protection import caller_by_key, rules_from_settings
from .runtime.settings import Key, KitSettings, NamedUrls, Timeout, Url
from .upstream.client import Policy, Upstream, open_upstream
from .upstream.errors import UpstreamError
from .web.access import Caller
from .web.lifetime import Rules, protect
from .web.openapi import OPENAPI_RESPONSES, OPENAPI_STREAM, document_keys
from .web.produced import BodyStream
from .web.rules import route_rules
from .web.sse import EventStream
from .web.state import provided

__version__ = "0.3.0"

__all__ = [
    "OPENAPI_RESPONSES",
    "OPENAPI_STREAM",
    "BodyStream",
    "BudgetExceeded",
    "CallTimeout",
    "Caller",
    "Emit",
    "Event",
    "EventStream",
    "Key",
    "KitSettings",
    "NamedUrls",
    "Policy",
    "Problem",
    "Rules",
    "Runtime",
    "Timeout",
    "Upstream",
    "UpstreamError",
    "Url",
    "bounded_cleanup",
    "budget",
    "call_timeout",
    "caller_by_key",
    "document_keys",
    "every",
    "fan_out",
    "fan_out_settled",
    "open_runtime",
    "open_stream",
    "open_upstream",
    "open_workers",
    "protect",
    "provided",
    "report",
    "request_id",
    "route_rules",
    "rules_from_settings",
    "run_native",
    "run_to_end",
    "time_left",
]
