"""Each rule of the lint step fires on a bad sample, and none fires on the right way."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLEANUP = "try:\n    await work()\nfinally:\n    {}\n        await work()"
SAMPLES = {
    "swallowed": (
        "try:\n    await work()\nexcept anyio.get_cancelled_exc_class():\n    pass",
        "ASYNC103",
    ),
    "bare_except": ("try:\n    await work()\nexcept:\n    pass", "ASYNC103"),
    "suppressed": ("with contextlib.suppress(BaseException):\n    await work()", "SCOPE2"),
    "ordinary_cleanup": (CLEANUP.format("if work:"), None),
    "unbounded": (CLEANUP.format("with anyio.CancelScope(shield=True):"), "SCOPE1"),
    "endless": (CLEANUP.format("with anyio.move_on_after(None, shield=True):"), "SCOPE1"),
    "yield_in_scope": ("with anyio.fail_after(1):\n    yield await work()", "ASYNC101"),
    "yield_in_timeout": ("with call_timeout(1, 'x'):\n    yield await work()", "ASYNC101"),
    "yield_in_stream": ("async with open_stream(work, buffer=1) as s:\n    yield s", "ASYNC101"),
    "sleeping": ("time.sleep(1)", "ASYNC251"),
    "blocking_http": ("httpx.get('x')", "ASYNC210"),
    "gather": ("await asyncio.gather(work())", "TID251"),
    "create_task": ("return asyncio.create_task(work())", "TID251"),
    "shield": ("await asyncio.shield(work())", "TID251"),
    "good": (CLEANUP.format("with bounded_cleanup(1, 'x'):"), None),
}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name, (body, _) in SAMPLES.items():
        head = "import asyncio, contextlib, time, anyio, httpx\n\nasync def sample(work):\n"
        (folder / f"{name}.py").write_text(head + textwrap.indent(body, "    ") + "\n")
    ruff = [
        "-m",
        "ruff",
        "check",
        "--no-cache",
        "--config=pyproject.toml",
        "--output-format=concise",
    ]
    lines = []
    for command in (["scripts/guard_rails.py"], [*ruff, "--ignore=F,E401,I"]):
        done = subprocess.run(
            [sys.executable, *command, folder], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 1
        lines += (done.stdout + done.stderr).splitlines()
    return lines


def test_each_rule_fires(findings):
    for name, (_, code) in SAMPLES.items():
        found = " ".join(line for line in findings if f"{name}.py:" in line)
        assert code in found if code else not found, name


def test_a_file_that_has_passed_is_checked_again_once_it_changes(tmp_path):
    command = [sys.executable, ROOT / "scripts/guard_rails.py", "sample.py"]
    for name, status in [("good", 0), ("good", 0), ("swallowed", 1), ("swallowed", 1)]:
        source = "import anyio\nasync def sample(work):\n" + textwrap.indent(SAMPLES[name][0], " ")
        (tmp_path / "sample.py").write_text(source)
        assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == status
