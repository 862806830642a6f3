"""Real clients against a generated service: Node's OpenAI SDK, LangChain, the AI SDK and AG-UI."""

import shutil
from pathlib import Path

from ..support import follow_recipes, generate, program, run, tool

HERE = Path(__file__).parent
PACKAGES = "openai @langchain/core @langchain/openai zod ai @ai-sdk/react react @ag-ui/client"


def test_each_client_finishes_a_turn(tmp_path):
    project = generate(tmp_path / "out")
    follow_recipes(project, "ai-sdk", "ag-ui")
    run(program("npm"), "install", "--silent", "--prefix", project, *PACKAGES.split())
    shutil.copy(HERE / "clients.mjs", project)
    shutil.copy(HERE / "clients_drills.py", project / "tests/test_clients.py")
    pytest = ["--with", "langchain-openai", "python", "-m", "pytest", "tests/test_clients.py"]
    assert "4 passed" in tool("uv", "run", *pytest, cwd=project).stdout
