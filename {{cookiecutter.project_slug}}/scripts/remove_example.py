"""Delete the example: its files, every line that is marked as part of it, and this script."""

import ast
import re
import shutil
from pathlib import Path

PACKAGE = Path(
    "src",
    "my_service",
)
FILES = [
    PACKAGE / "demo/sources.py",
    Path("tests/test_example.py"),
    Path("scripts/remove_example.py"),
]
MARKED = [
    *PACKAGE.glob("*.py"),
    *(path for path in PACKAGE.glob("*/*.py") if path.parent.name != "kit"),
    *map(Path, ["tests/conftest.py", "README.md", "Makefile", ".env.example"]),
]

BLOCK = r"^ *(?:#|<!--) example: start.*\n(?s:.*?)^ *(?:#|<!--) example: end.*\n"
LINE = r"^(.*)  # example\n"


def without_example(text: str, is_code: bool) -> str:
    text = re.sub(BLOCK, "", text, flags=re.MULTILINE)
    rest = re.sub(LINE, "", text, flags=re.MULTILINE)
    nodes = ast.walk(ast.parse(tidy(rest))) if is_code else ()
    used = {node.id for node in nodes if isinstance(node, ast.Name)}

    def keep_if_needed(line: re.Match[str]) -> str:
        """The example imported it, such as `Upstream`, but your own code has come to use it."""
        imported = re.fullmatch(r"(?:from \S+ import | +)([A-Z]\w+),?", line[1])
        return f"{line[1]}\n" if imported and imported[1] in used else ""

    text = re.sub(LINE, keep_if_needed, text, flags=re.MULTILINE)
    return tidy(text) if is_code else text


def tidy(code: str) -> str:
    """Close the gaps, as the formatter would."""
    code = re.sub(r"\(\n *\)", "()", code)
    code = re.sub(r"\{\n *\}", "{}", code)
    code = re.sub(r"\n{3,}(?=from |import )", "\n\n", code)
    return re.sub(r"\n{4,}", "\n\n\n", code).rstrip() + "\n"


if __name__ == "__main__":
    for path in filter(Path.exists, MARKED):
        before = path.read_text(encoding="utf-8")
        if re.search(f"{BLOCK}|{LINE}", before, flags=re.MULTILINE):
            after = without_example(before, path.suffix == ".py")
            path.write_text(after, encoding="utf-8", newline="\n")
    shutil.rmtree(PACKAGE / "search", ignore_errors=True)
    for path in FILES:
        path.unlink(missing_ok=True)
