"""Delete the example: its files, every line that is marked as part of it, and this script."""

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
LINE = r"^.*  # example\n"


def tidy(code: str) -> str:
    """Close the gaps, as the formatter would."""
    code = re.sub(r"\(\n *\)", "()", code)
    code = re.sub(r"\{\n *\}", "{}", code)
    code = re.sub(r"\n{3,}(?=from |import )", "\n\n", code)
    return re.sub(r"\n{4,}", "\n\n\n", code).rstrip() + "\n"


if __name__ == "__main__":
    for path in filter(Path.exists, MARKED):
        before = path.read_text(encoding="utf-8")
        after = re.sub(f"{BLOCK}|{LINE}", "", before, flags=re.MULTILINE)
        if after != before:
            text = tidy(after) if path.suffix == ".py" else after
            path.write_text(text, encoding="utf-8", newline="\n")
    shutil.rmtree(PACKAGE / "search", ignore_errors=True)
    for path in FILES:
        path.unlink(missing_ok=True)
