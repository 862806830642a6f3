"""Generate projects, install them, and run their commands."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SERVICE = ROOT / "{{cookiecutter.project_slug}}"
KINDS = ["web", "agent", "durable-agent"]
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}

# Nothing of this test run's own environment may reach a generated project.
ENV = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("APP_", "PYTEST_", "MAKE", "PYTHONPATH", "VIRTUAL_ENV", "UV_PROJECT"))
}
# Let child processes keep bytecode, or each one compiles every library that it imports again.
ENV.pop("PYTHONDONTWRITEBYTECODE", None)
# mypy checks each file's hash, so projects can share the work of reading the libraries.
ENV["MYPY_CACHE_DIR"] = str(ROOT / ".cache/mypy" / os.environ.get("PYTEST_XDIST_WORKER", "main"))
ENV["GUARD_RAILS_CACHE"] = str(ROOT / ".cache/guard_rails")


def run(*command, cwd=None, env=None, check=True):
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=ENV | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout[-20_000:]
    return done


def tool(name, *arguments, **options):
    return run(sys.executable, "-m", name, *arguments, **options)


def cookiecutter(folder, template=ROOT, *flags, check=True, env=None, **answers):
    folder.mkdir(exist_ok=True, parents=True)
    config = folder.parent / f"{folder.name}-config.yaml"  # Keep out of the user's home.
    config.write_text(f"cookiecutters_dir: '{config}.clones'\nreplay_dir: '{config}.replay'\n")
    given = [f"{name}={value}" for name, value in answers.items()]
    flags = [*flags, "--no-input", "--config-file", config, "-o", folder]
    return tool("cookiecutter", *flags, template, *given, check=check, env=env)


def generate(folder, template=ROOT, project_name="Acme Agent", **options):
    cookiecutter(folder, template, project_name=project_name, **options)
    [project] = folder.iterdir()
    return project


def install(folder, *requirements):
    """A clean environment. Returns its bin folder."""
    tool("uv", "venv", "-q", "--python", sys.executable, folder)
    tool("uv", "pip", "install", "-q", "--compile-bytecode", "--python", folder, *requirements)
    return folder / "bin"


@contextmanager
def running(*command, cwd, env=None):
    """Yield the process, and the URL that it prints. Its output is in `cwd/log`."""
    with (cwd / "log").open("w") as log:
        env = ENV | {"APP_PORT": "0"} | (env or {})
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)
    try:
        announced = r'(?:"url":"|running on )(http://[\d.]+:\d+)'
        eventually(lambda: process.poll() is not None or re.search(announced, logged(cwd)))
        assert process.poll() is None
        yield process, re.search(announced, logged(cwd))[1].replace("0.0.0.0", "127.0.0.1")
    finally:
        process.kill()
        process.wait()
        print(logged(cwd))


def logged(folder):
    return (folder / "log").read_text()


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip(f"{names[0]} is not installed")
    return found


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)


def follow(page, folder):
    """Make the edits that a page asks for: "Append to", "Replace" or "In" a file, then the code."""
    edits = re.findall(r"(?ms)\b(Append to|Replace|In)\s`(\S+?)`:\s+```\w+\n(.*?)^```$", page)
    assert len(edits) == len(re.findall("```(?:python|diff)", page)) > 0
    for verb, name, code in edits:
        text = (folder / name).read_text() if (folder / name).exists() else ""
        if verb == "In":
            for hunk in code.split("@@\n"):
                before, after = (
                    "".join(line[1:] for line in hunk.splitlines(True) if line[0] != left_out)
                    for left_out in "+-"
                )
                assert text.count(before) == 1, (name, before)
                text = text.replace(before, after)
        else:
            text = f"{text}\n\n{code}" if text and verb == "Append to" else code
        (folder / name).write_text(text)


def follow_recipes(project, *names):
    for name in names:
        text = (ROOT / f"docs/recipes/{name}.md").read_text()
        for package in re.findall(r"`uv add '(.*?)'`", text):
            tool("uv", "add", "-q", package, cwd=project)
        follow(text, project / "src/acme_agent")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    kept = (path for path in files if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in kept}


def commit(folder):
    identity = ["user.name=Test", "user.email=test@example.com", "commit.gpgsign=false"]
    git = ["git", *(part for each in identity for part in ("-c", each))]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        run(*git, *arguments, cwd=folder)


def copy_template(folder):
    for name in (SERVICE.name, "hooks"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / name, folder / name)
    for name in ("cookiecutter.json", ".gitattributes"):
        shutil.copy(ROOT / name, folder)
    commit(folder)
