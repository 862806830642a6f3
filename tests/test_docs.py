"""The tutorial and the pydantic-ai recipe run as written, and what the docs point to exists."""

import re
import shutil
from urllib.parse import unquote

from .support import ROOT, SERVICE, blocks, generate, tool

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_the_tutorial(tmp_path):
    project = generate(tmp_path / "out")
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, code in zip(
        re.findall(r"Append to\s`(.*?)`", text), blocks("tutorial.md", "python"), strict=True
    ):
        before = (project / name).read_text() + "\n\n" if (project / name).exists() else ""
        (project / name).write_text(before + code)
    tool("ruff", "format", "--diff", cwd=project)
    tool("ruff", "check", cwd=project)
    done = tool("uv", "run", "--all-extras", "pytest", "tests/test_mine.py", cwd=project)
    assert "4 passed" in done.stdout


def test_other_frameworks_behind_the_same_routes(tmp_path):
    project = generate(tmp_path / "out")
    [recipe] = blocks("agent.md", "python")
    (project / "src/acme_agent/agent/wiring.py").write_text(recipe)
    shutil.copy(ROOT / "tests/recipe_drills.py", project / "tests/test_recipe.py")
    shutil.copy(ROOT / "tests/langgraph_drills.py", project / "tests/test_langgraph.py")
    tool("uv", "add", "pydantic-ai-slim[openai]", "langgraph", cwd=project)
    drills = ["tests/test_recipe.py", "tests/test_langgraph.py"]
    assert "6 passed" in tool("uv", "run", "--all-extras", "pytest", *drills, cwd=project).stdout


def test_links_and_named_drills_exist():
    tests = "".join(path.read_text("utf-8") for path in SERVICE.glob("tests/**/*.py"))
    for page in PAGES:
        text = page.read_text("utf-8")
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / unquote(link)).exists(), (page, link)
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}" in tests, (page, name)


def test_every_setting_is_documented():
    names = set(re.findall(r"\b(APP_\w+)=", (SERVICE / ".env.example").read_text()))
    assert names <= set(re.findall(r"APP_\w+", (ROOT / "docs/settings.md").read_text()))
