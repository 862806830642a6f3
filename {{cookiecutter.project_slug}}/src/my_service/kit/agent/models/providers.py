"""Anthropic's, Google's and OpenAI's Responses APIs, through pydantic-ai's model classes.

They only write the request and read the reply. It goes through our `Upstream`, and the timeouts,
the retries and the errors are ours. This needs the `providers` extra.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import httpx2
import pydantic_ai as ai
from pydantic_ai import exceptions, models
from pydantic_ai.direct import model_request_stream

from ...concurrency import memory
from ...concurrency.deadlines import CallTimeout, call_timeout
from ...concurrency.drain import Overloaded
from ...concurrency.native import run_native
from ...events import Event
from ...problems import Problem
from ...upstream.client import Policy, Upstream
from ...upstream.errors import UpstreamError, scrub, secrets_in
from ...upstream.retries import TRANSIENT_STATUSES, Retrier
from ..contract import Step, ToolCall, Usage, unique_call_id
from ..deltas import CUT_OFF, well_formed
from .api import COPIES_OF_AN_ANSWER, Answer, Question
from .bridge import Bridge
from .failures import is_lasting
from .translation import PARTS, Part, as_messages, as_parameters, as_settings, event_for


def create_model(api: str, name: str, url: str, key: str, bridge: Bridge) -> models.Model:
    """Importing an SDK takes a second or so, so call this in a thread."""
    client = httpx2.AsyncClient(transport=bridge, timeout=None)
    if api == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        url = url.rstrip("/").removesuffix("/v1")
        anthropic = AnthropicProvider(api_key=key, base_url=url, http_client=client)
        return AnthropicModel(name, provider=anthropic)
    if api == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        url = url.rstrip("/").removesuffix("/v1beta")
        return GoogleModel(
            name, provider=GoogleProvider(api_key=key, base_url=url, http_client=client)
        )
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIResponsesModel(name, provider=OpenAIProvider(url, key, http_client=client))


class ProviderApi:
    def __init__(
        self,
        model: models.Model,
        upstream: Upstream,
        policy: Policy,
        options: Mapping[str, Any],
        key: str,
    ) -> None:
        self._secrets = secrets_in([key, *upstream.headers.values()])
        self.name, self.provider = model.model_name, model.system
        self._model, self._upstream, self._policy = model, upstream, policy
        self._retrier = Retrier(policy.attempts, partial(policy.observer.retry, upstream.name))
        self._defaults: ai.ModelSettings = {"max_retries": 0}
        if "max_tokens" in options:  # Anthropic's SDK would put in a default of its own.
            self._defaults["max_tokens"] = options["max_tokens"]

    async def ask(self, question: Question) -> Answer:
        messages = as_messages(question.messages, self.name)
        if self.provider.startswith("google") and any(map(_has_a_link, question.messages)):
            # pydantic-ai would fetch it from here, and the address is the client's choice.
            raise Problem(422, "invalid_request", "this model needs images as base64 data: URLs")
        attempt = partial(self._attempt, question, messages)
        response, text = await self._retrier.run(partial(run_native, attempt))
        usage = response.usage
        step = self._step(response, text, question)
        return Answer(step, usage.cache_read_tokens, usage.output_reasoning_tokens)

    async def _attempt(
        self, question: Question, messages: list[ai.ModelMessage]
    ) -> tuple[ai.ModelResponse, str]:
        name, size, has_emitted = self._upstream.name, 0, False
        text, purpose = _Text(), object()
        takes_a_schema = bool(self._model.profile.get("supports_json_schema_output"))
        request = partial(
            model_request_stream,
            model_settings=self._defaults | as_settings(question.options),
            model_request_parameters=as_parameters(
                question.tools, question.options, takes_a_schema=takes_a_schema
            ),
        )
        try:
            with call_timeout(self._policy.idle_timeout or 1e9, f"{name} (idle)") as idle:
                async with request(self._model, messages) as stream:
                    async for change in stream:
                        idle.restart()
                        event = text.event_for(change)
                        size += len(
                            event.data["text"] if event else repr(getattr(change, "delta", ""))
                        )
                        if size > self._policy.max_bytes:
                            raise UpstreamError(name, "sent an answer that is too long")
                        await memory.wait_to_hold(COPIES_OF_AN_ANSWER * size, purpose)
                        is_shown = event is not None and question.is_shown(event)
                        question.on_progress(is_shown)
                        if event is not None:
                            has_emitted |= is_shown
                            await question.emit(event)
            response = stream.get()
            if response.finish_reason in (None, "error") or response.state != "complete":
                what = "ended its stream before the answer was finished"
                raise UpstreamError(name, what, transient=True)
        except Exception as error:
            ours = self._translate(error, question)
            if isinstance(ours, UpstreamError) and has_emitted:
                ours.transient = False
            raise ours from None
        return response, "".join(text.pieces)

    def _translate(self, error: Exception, question: Question) -> Exception:
        cause: BaseException | None = error
        while cause is not None:  # The SDKs wrap what the upstream raises.
            if isinstance(cause, UpstreamError | CallTimeout | Overloaded):
                return cause
            cause = cause.__cause__
        if isinstance(error, exceptions.UserError | NotImplementedError):
            return Problem(422, "invalid_request", f"the model cannot do that: {error}"[:300])
        words = f"{type(error).__name__}: {getattr(error, 'body', None) or error}"
        if isinstance(error, exceptions.ModelContextWindowExceededError):
            words = f"context_length_exceeded {words}"
        status = getattr(error, "status_code", None)
        failure = UpstreamError(
            self._upstream.name,
            f"answered {status}" if status else "reported an error",
            reason=scrub(words, secrets=self._secrets, sent=repr(question.messages).encode()),
            status=status,
            transient=status in TRANSIENT_STATUSES if status else not is_lasting(words),
            retry_after=getattr(error, "retry_after", None) or 0,
        )
        failure.words = words
        failure.add_note(failure.reason)
        failure.transient &= not isinstance(error, exceptions.ModelQuotaExceededError)
        return failure

    def _step(self, response: ai.ModelResponse, text: str, question: Question) -> Step:
        reason, taken = str(response.finish_reason), question.taken_ids()
        parts = [part for part in response.parts if isinstance(part, Part)]
        if reason in CUT_OFF:
            parts = [part for part in parts if not isinstance(part, ai.ToolCallPart)]
        calls = []
        for part in parts:
            if isinstance(part, ai.ToolCallPart):
                part.tool_call_id = unique_call_id(part.tool_call_id, taken)
                calls.append(ToolCall(part.tool_call_id, part.tool_name, part.args_as_json_str()))
        state = {}
        if any(isinstance(part, ai.ThinkingPart) or part.provider_details for part in parts):
            dumped = PARTS.dump_python(parts, mode="json")
            state = {"model": self.name, "provider": response.provider_name, "parts": dumped}
        used = response.usage
        usage = Usage(used.input_tokens, used.output_tokens, used.total_tokens)
        ending = reason if reason in CUT_OFF else "tool_calls" if calls else "stop"
        return Step(text, calls, ending, usage, state)


class _Text:
    """A reply's text. Where a thought or a call splits it, the two parts must not run together."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._gap = ""

    def event_for(self, change: object) -> Event | None:
        if isinstance(change, ai.PartStartEvent) and not isinstance(change.part, ai.TextPart):
            self._gap = "\n\n" if self.pieces else ""
        if (event := event_for(change)) is None:
            return None
        text = well_formed(event.data["text"])
        if event.name == "token":
            text, self._gap = self._gap + text, ""
            self.pieces.append(text)
        return Event(event.name, {"text": text})


def _has_a_link(message: dict[str, Any]) -> bool:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return any(part.get("image_url", {}).get("url", "").startswith("http") for part in parts)
