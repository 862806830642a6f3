"""Drop what the kind leaves out, and put the answers in place of the placeholders.

Markers, in a `#` or `<!-- -->` comment:
    code  # [agent]                      keep the line only in kinds with that feature
    # [agent:start] ... # [agent:end]    the same for a block
    # [web only] code                    a line that only this kind has, commented out in place
"""

import json
import re
import shutil
from pathlib import Path

NAME, SLUG, DESCRIPTION, KIND = json.loads(r"""[
    {{ cookiecutter.project_name | tojson }}, {{ cookiecutter.project_slug | tojson }},
    {{ cookiecutter.description | tojson }}, {{ cookiecutter.kind | tojson }}
]""")
PACKAGE = SLUG.replace("-", "_")

FEATURES = {"web": [], "agent": ["agent"]}[KIND]
PATHS = {
    "agent": ["src/my_service/agent", "src/my_service/demo/model.py", "tests/agent"],
}
# What running the template in place can leave there.
LITTER = [".venv", ".tools", ".env", ".hypothesis", ".*_cache", "uv.lock", "**/__pycache__"]
TEXT = {"", ".py", ".md", ".toml", ".yaml", ".yml", ".example"}
LINE_LENGTH = 100

BLOCK = re.compile(r"\s*(?:#|<!--) \[(\w+):(start|end)\](?: -->)?\n")
LINE = re.compile(r" +# \[(\w+)\]$")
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
    unwanted = [path for feature in PATHS if feature not in FEATURES for path in PATHS[feature]]
    for pattern in LITTER + unwanted:
        for path in list(Path().glob(pattern)):
            remove(path)
    for path in Path().rglob("*"):
        if path.is_file() and path.suffix in TEXT:
            text = fill_in(select(path.read_text(encoding="utf-8")), path.suffix)
            if path.suffix == ".py":
                text = re.sub(r"(?m)^(from \S+ import )([\w, ]+)$", wrap_import, text)
            path.write_text(text, encoding="utf-8", newline="\n")
    Path("src/my_service").rename(Path("src", PACKAGE))
    print(f"Created {SLUG}. Next: cd {SLUG} && make demo")


if __name__ == "__main__":
    main()
