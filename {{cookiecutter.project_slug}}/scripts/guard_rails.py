"""Lint for cancellation bugs: flake8-async, taught about our scopes, and two checks it lacks.

Usage: python scripts/guard_rails.py PATH...    Silence a line with `# noqa: CODE (reason)`.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

# A yield inside a scope (101), swallowed cancellation (103, 104), a missing await (105), and two
# ways to misuse a task group (111, 121). If you serve on trio, which gives cleanup no grace, add
# ASYNC102: an await in `finally` with no shield.
RULES = "ASYNC101,ASYNC103,ASYNC104,ASYNC105,ASYNC111,ASYNC121"
# flake8-async knows only anyio's own names, so it is shown a copy that uses them.
ALIASES = {
    r"bounded_cleanup\(": "anyio.move_on_after(1, shield=True), _(",
    r"(?:budget|call_timeout)\(": "anyio.fail_after(",
    r"(?:open_stream|open_workers)\(": "anyio.create_task_group(",
}
CANCELLATIONS = ("BaseException", "Cancelled", "get_cancelled_exc_class")
# flake8-async takes a tenth of a second for a file, so those that have passed are remembered here.
PASSED = Path(os.environ.get("GUARD_RAILS_CACHE", ".guard_rails_cache"))


def own_checks(source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign) and ast.unparse(node).endswith(".shield = True"):
            yield node.lineno, "SCOPE1 a shield with no deadline can hang: use bounded_cleanup"
        if not isinstance(node, ast.Call):
            continue
        name = ast.unparse(node.func).rpartition(".")[2]
        options = {each.arg: ast.unparse(each.value) for each in node.keywords}
        if options.get("shield", "False") != "False":
            limits = [*map(ast.unparse, node.args), options.get("deadline"), options.get("delay")]
            if not any(each and not re.search(r"\b(inf|None)\b", each) for each in limits):
                yield node.lineno, "SCOPE1 a shield with no deadline can hang: use bounded_cleanup"
        if name == "suppress" and any(word in ast.unparse(node) for word in CANCELLATIONS):
            yield node.lineno, "SCOPE2 this swallows cancellation"


def with_anyio_names(source: str) -> str:
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.withitem):
            index = node.context_expr.lineno - 1
            for ours, theirs in ALIASES.items():
                lines[index] = re.sub(rf"\b(?:\w+\.)*{ours}", theirs, lines[index])
    return "\n".join(lines)


def check(files: list[Path]) -> list[str]:
    findings = []
    with tempfile.TemporaryDirectory() as folder:
        copies = {}
        for number, path in enumerate(files):
            source = path.read_text(encoding="utf-8")
            for line, message in own_checks(source):
                if f"noqa: {message.split()[0]}" not in source.split("\n")[line - 1]:
                    findings.append(f"{path}:{line}: {message}")
            copies[f"{number}.py"] = path
            Path(folder, f"{number}.py").write_text(with_anyio_names(source), encoding="utf-8")
        command = [sys.executable, "-m", "flake8_async", "--anyio", f"--enable={RULES}", *copies]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    for finding in result.stdout.splitlines():
        name, _, rest = finding.partition(":")
        findings.append(f"{copies.get(name, name)}:{rest}")
    if result.returncode and not result.stdout:
        findings.append(f"flake8-async failed: {result.stderr}")
    return findings


def check_changed(files: list[Path]) -> list[str]:
    checker = Path(__file__).read_bytes() + version("flake8-async").encode()
    marks = {path: PASSED / sha256(checker + path.read_bytes()).hexdigest() for path in files}
    changed = [path for path in files if not marks[path].exists()]
    if changed and (findings := check(changed)):
        return findings
    PASSED.mkdir(parents=True, exist_ok=True)
    for path in changed:
        marks[path].touch()
    return []


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    files = [f for p in paths for f in (sorted(p.rglob("*.py")) if p.is_dir() else [p])]
    sys.exit("\n".join(check_changed(files)) or 0)
