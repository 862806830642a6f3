"""Drop what the kind leaves out, and put the answers in place of the placeholders.

Markers, in each language's own kind of comment:
    code  # [agent]                      keep the line only in kinds with that feature
    # [agent:start] ... # [agent:end]    the same for a block
    # [web only] code                    a line that only this kind has, commented out in place

Lines that are marked `# example` keep their mark. `scripts/remove_example.py` deletes them.
"""

import json
import re
import runpy
import shutil
from pathlib import Path

NAME, SLUG, DESCRIPTION, KIND, EXAMPLE = json.loads(r"""[
    {{ cookiecutter.project_name | tojson }}, {{ cookiecutter.project_slug | tojson }},
    {{ cookiecutter.description | tojson }}, {{ cookiecutter.kind | tojson }},
    {{ cookiecutter.example | tojson }}
]""")
PACKAGE = SLUG.replace("-", "_")

FEATURES = {"web": [], "agent": ["agent"], "durable-agent": ["agent", "storage"]}[KIND]
PATHS = {
    "agent": [
        "src/my_service/agent",
        "src/my_service/kit/agent",
        "src/my_service/demo/model.py",
        "tests/kit/agent",
        "tests/kit/fixture/notes",
        "tests/kit/fixture/tools.py",
    ],
    "storage": [
        "src/my_service/storage",
        "src/my_service/kit/storage",
        "src/my_service/demo/refunds.py",
        "tests/test_tables.py",
        "src/my_service/kit/agent/page/approvals.js",
        "src/my_service/kit/agent/page/conversations.js",
        "src/my_service/kit/agent/page/runs.js",
        "tests/kit/storage",
    ],
}
# Not "every file": with --overwrite-if-exists the folder may hold a .git, a .venv or a .env.
TEMPLATED = """
src/my_service/**/*.py tests/**/*.py deploy/kubernetes.yaml README.md AGENTS.md pyproject.toml
Makefile Dockerfile compose.yaml .env.example .gitignore .gitattributes
scripts/remove_example.py src/my_service/kit/README.md
src/my_service/kit/**/*.html src/my_service/kit/**/*.css src/my_service/kit/**/*.js
""".split()  # noqa: SIM905
LINE_LENGTH = 100

BLOCK = re.compile(r"\s*(?:#|//|/\*|<!--) \[(\w+):(start|end)\](?: -->| \*/)?\n")
LINE = re.compile(r" +(?:#|//) \[(\w+)\]$")
ONLY = re.compile(r"# \[([\w-]+) only\] ")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def select(text: str) -> str:
    kept, open_blocks = [], []
    for line in text.splitlines(keepends=True):
        if block := BLOCK.fullmatch(line):
            if block[2] == "start":
                open_blocks.append(block[1])
            else:
                open_blocks.pop()
            continue
        only = ONLY.search(line)
        if set(open_blocks + LINE.findall(line)) <= set(FEATURES) and (not only or only[1] == KIND):
            kept.append(ONLY.sub("", LINE.sub("", line)))
    return "".join(kept)


def one_line(answer: str) -> str:
    # Under a non-UTF-8 locale, accents on the command line arrive as lone surrogates.
    text = answer.encode(errors="surrogateescape").decode(errors="replace")
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())


def fill_in(text: str, suffix: str) -> str:
    def escaped(answer: str) -> str:
        if suffix == ".toml":
            return json.dumps(one_line(answer), ensure_ascii=False)[1:-1]
        return re.sub(r"([\\`*_<\[])", r"\\\1", one_line(answer))

    answers = {
        "my_service": PACKAGE,
        "my-service": SLUG,
        "My Service": escaped(NAME),
        "My description": escaped(DESCRIPTION),
    }
    # In one pass, so that an answer which holds a placeholder stays as it is.
    return re.sub("|".join(answers), lambda found: answers[found[0]], text)


def wrap_import(found: re.Match[str]) -> str:
    """As the formatter would, where a long package name has made the line too long."""
    if len(found[0]) <= LINE_LENGTH:
        return found[0]
    names = "".join(f"    {name},\n" for name in found[2].split(", "))
    return f"{found[1]}(\n{names})"


def main() -> None:
    for feature in PATHS.keys() - FEATURES:
        for path in PATHS[feature]:
            remove(Path(path))
    for pattern in TEMPLATED:
        for file in Path().glob(pattern):
            before = file.read_text(encoding="utf-8")
            text = fill_in(select(before), file.suffix)
            if text == before:
                continue
            if file.suffix == ".py":
                text = re.sub(r"(?m)^(from \S+ import )([\w, ]+)$", wrap_import, text)
                text = re.sub(r"\n{4,}", "\n\n\n", text)  # Where a marker stood between them.
                text = re.sub(r"\n+\Z", "\n", text)
            file.write_text(text, encoding="utf-8", newline="\n")
    if PACKAGE != "my_service":
        shutil.copytree("src/my_service", f"src/{PACKAGE}", dirs_exist_ok=True)
        shutil.rmtree("src/my_service")
    if EXAMPLE == "no":
        runpy.run_path("scripts/remove_example.py", run_name="__main__")
    print(f"Created {SLUG}. Next: cd {SLUG} && make demo")


if __name__ == "__main__":
    main()
