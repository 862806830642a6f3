"""Give a journal to a run that stored format 1 left in flight.

That format kept a run's steps in DBOS, in order, and noted nothing before a tool started. So each
call that has no result is entered as started: if it is not repeatable, it does not run again.

This happens when the run resumes and not in a migration, because during a rolling deploy the old
replicas go on recording after the schema has changed.
"""

from collections import Counter
from contextvars import Context
from typing import Any

import anyio
import sqlalchemy as sa
from dbos import DBOS, StepInfo
from pydantic_core import from_json

from ..agent import records
from ..agent.contract import Message, ToolCall, ToolResult
from ..agent.records import Record
from . import runs
from .database import Database
from .tables import run_events

_Outcome = tuple[ToolCall, ToolResult | None]


async def adopt(database: Database, attempt: runs.Attempt) -> dict[str, Record]:
    """Store the run's journal, and return it. It is empty if the run had done nothing."""
    # In an empty context, or DBOS would record this query as a step of the workflow.
    recorded = await anyio.to_thread.run_sync(
        Context().run, DBOS.list_workflow_steps, attempt.run_id, abandon_on_cancel=True
    )

    def store(connection: sa.Connection) -> dict[str, Record]:
        found = _journal_from(connection, attempt.run_id, attempt.messages, recorded)
        return {key: runs.write_step(connection, attempt, key, each) for key, each in found.items()}

    return await database.insist(store)


def _journal_from(
    connection: sa.Connection, run_id: str, messages: list[Message], recorded: list[StepInfo]
) -> dict[str, Record]:
    journal: dict[str, Record] = {}
    calls: list[_Outcome] = []
    for reply, results in _by_model_step(recorded):
        step = records.step_from(reply)
        journal[records.question_key(messages)] = records.step_record(step)
        if max(results, default=0) >= len(step.tool_calls):
            results = {}  # The loop made calls of its own, so order does not tell whose is whose.
        made = [(call, results.get(index)) for index, call in enumerate(step.tool_calls)]
        calls += made
        answers = [call.answered_by(result.content) for call, result in made if result]
        messages = [*messages, step.as_message(), *answers]
    seen: Counter[str] = Counter()
    # A loop that was wrapped recorded no steps, but its events tell what it called.
    for call, result in calls if recorded else _calls_in_events(connection, run_id):
        first = records.call_key(run_id, call, 0)
        record = records.call_record(call, call.idempotency_key)
        key = records.call_key(run_id, call, seen[first])
        journal[key] = records.with_result(record, result) if result else record
        seen[first] += 1
    return journal


def _by_model_step(recorded: list[StepInfo]) -> list[tuple[Any, dict[int, ToolResult]]]:
    """Each reply of the model, and the results of its calls by their position."""
    replies: list[tuple[Any, dict[int, ToolResult]]] = []
    first_tool = 0
    for each in sorted(recorded, key=lambda each: each["function_id"]):
        output = each["output"] or {}
        if each["function_name"] == "model" and "tool_calls" in output:
            replies.append((output, {}))
            first_tool = each["function_id"] + 1
        elif each["function_name"] == "tool" and output and replies:
            replies[-1][1][each["function_id"] - first_tool] = ToolResult(**output)
    return replies


def _calls_in_events(connection: sa.Connection, run_id: str) -> list[_Outcome]:
    e = run_events.c
    query = sa.select(e.name, e.data).where(e.run_id == run_id).order_by(e.number)
    calls: list[_Outcome] = []
    places: dict[str, int] = {}
    for name, text in connection.execute(query.where(e.name.in_(["tool_call", "tool_result"]))):
        data = from_json(text)
        if name == "tool_call":
            places[data["id"]] = len(calls)
            calls.append((ToolCall(data["id"], data["name"], data["arguments"]), None))
        elif (place := places.get(data["id"])) is not None:
            calls[place] = calls[place][0], ToolResult(data["outcome"], data["content"])
    return calls
