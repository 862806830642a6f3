"""The agent's tools. To add one, write a typed async function with a docstring here.

The model reads the name, the docstring and the types. A tool's timeout is APP_CALL_TIMEOUT
unless it sets its own.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import anyio

from ..kit.agent.registry import Context, Registry, ToolError
from ..kit.concurrency.processes import run_killable

tool = Registry()

NOTES = Path(__file__).with_name("notes")
# Limiters of their own: these tools cannot take the threads that other code needs.
_note_readers = anyio.CapacityLimiter(4)
_matchers = anyio.CapacityLimiter(2)


@tool(repeatable=True)
async def search(context: Context, source: str, query: str) -> Any:
    """Search one source."""
    if source not in context.sources:
        raise ToolError(f"no such source; there are: {', '.join(context.sources) or 'none'}")
    return await context.sources[source].get_json(params={"q": query})


@tool(repeatable=True)
async def search_notes(phrase: str) -> list[str]:
    """Find the lines that hold a phrase, in the notes about this service."""

    def scan() -> list[str]:
        found = []
        for path in sorted(NOTES.glob("**/*.md")):
            with path.open(encoding="utf-8-sig") as lines:
                for line in lines:
                    anyio.from_thread.check_cancelled()  # A thread stops only if it asks.
                    if phrase.casefold() in line.casefold():
                        found.append(f"{path.name}: {line.strip()}")
                    if len(found) == 50:
                        return found
        return found

    return await anyio.to_thread.run_sync(scan, limiter=_note_readers)


_MATCH = """
import itertools, json, re, signal, sys
if hasattr(signal, "alarm"):
    signal.alarm(10)  # In case the service is killed before it can kill this process.
pattern, text = json.load(sys.stdin)
try:
    print(json.dumps([m[0] for m in itertools.islice(re.finditer(pattern, text), 100)]))
except Exception:
    sys.exit(1)
"""


@tool(timeout=5, repeatable=True)
async def find_matches(pattern: str, text: str) -> Any:
    """Find the first 100 matches of a Python regular expression in a text."""
    # A bad pattern runs for years and holds the GIL. Only a process can be stopped then.
    command = [sys.executable, "-I", "-S", "-c", _MATCH]
    try:
        async with _matchers:
            return json.loads(await run_killable(command, json.dumps([pattern, text]).encode()))
    except subprocess.CalledProcessError:
        raise ToolError("that is not a valid regular expression") from None
