import json
import re
import shutil
import tomllib

import pytest

from .support import KINDS, ROOT, SERVICE, cookiecutter, generate, run, tool

GIT = [
    "git",
    "-c",
    "user.name=Test",
    "-c",
    "user.email=test@example.com",
    "-c",
    "commit.gpgsign=false",
]


def contents(project):
    files = (path for path in project.rglob("*") if path.is_file())
    return {str(path.relative_to(project)): path.read_bytes() for path in files}


def commit(folder):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        run(*GIT, *arguments, cwd=folder)


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "template.git"
    for name in (SERVICE.name, "hooks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("cookiecutter.json", ".gitattributes"):
        shutil.copy(ROOT / name, folder)
    commit(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Class", "keyword"),
        ("3D Agent", "digit"),
        ("JSON", "standard library"),
        ("Tests", "folder of the project"),
        ("httpx", "dependency"),
        ("Pydantic Core", "dependency"),
        ("!!!", "no letters"),
        ("x" * 300, "longer"),
    ],
)
def test_a_bad_name_is_refused_with_the_reason_and_leaves_nothing(tmp_path, name, reason):
    done = cookiecutter(tmp_path / "out", project_name=name, check=False)
    assert done.returncode != 0
    assert reason in done.stdout
    assert not list((tmp_path / "out").iterdir())


def test_every_declared_dependency_is_a_refused_name():
    config = tomllib.loads((SERVICE / "pyproject.toml").read_text())
    groups = [config["project"]["dependencies"], config["dependency-groups"]["dev"]]
    groups += config["project"]["optional-dependencies"].values()
    names = {re.match(r"[\w-]+", each)[0].replace("-", "_") for group in groups for each in group}
    assert names <= set((ROOT / "hooks/pre_gen_project.py").read_text().split())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["Z", "My Service", "Very long " * 6 + "one"])
def test_any_length_of_name_passes_the_format_check_with_no_marker_left(tmp_path, kind, name):
    project = generate(tmp_path / "out", project_name=name, kind=kind)
    leftovers = rb"\[(agent|storage)(:\w+)?\]| only\] |cookiecutter"
    if name != "My Service":
        leftovers += rb"|my[-_]service|My Service"
    assert not [path for path, data in contents(project).items() if re.search(leftovers, data)]
    tool("ruff", "format", "--no-cache", "--diff", cwd=project)
    tool("ruff", "check", "--no-cache", cwd=project)


def test_awkward_answers_under_a_non_utf8_locale(tmp_path):
    description = 'Café "quoted" \\n \'\'\' """ 😀 my_service \\'
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    name = 'Zoë\'s "Back\\slash"'
    project = generate(tmp_path / "out", project_name=name, description=description, env=env)
    config = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    assert config["project"]["description"] == description
    assert "Zoë's" in (project / "README.md").read_text(encoding="utf-8")
    tool("uv", "build", "-q", "--wheel", cwd=project)


def test_the_web_kind_has_no_trace_of_the_agent(tmp_path):
    project = generate(tmp_path / "out", project_name="Acme", kind="web")
    trace = rb"(?<!user-)\bagent\b|chat|\bmcp|openai|llama|APP_MODEL|\bmodel\b"
    trace += rb"|(?<!\.)\btools? |dbos|sql"
    found = {path: re.findall(trace, data, re.I) for path, data in contents(project).items()}
    assert not {path: words for path, words in found.items() if words or "agent" in path}


def test_the_agent_kind_has_no_trace_of_storage(tmp_path):
    files = contents(generate(tmp_path / "out"))
    trace = rb"storage|dbos|sqlal|alembic|postgres|conversation|APP_DATABASE"
    assert not [
        path for path, data in files.items() if re.search(trace, path.encode() + data, re.I)
    ]


def test_no_python_file_of_the_service_holds_jinja():
    jinja = re.compile(r"\{\{ *cookiecutter|\{%")
    assert not [path for path in SERVICE.rglob("*.py") if jinja.search(path.read_text("utf-8"))]


def test_a_git_url_and_an_autocrlf_clone_give_the_same_project(repository, tmp_path):
    expected = contents(generate(tmp_path / "plain"))
    assert contents(generate(tmp_path / "url", f"git+{repository.as_uri()}")) == expected
    run("git", "clone", "-qc", "core.autocrlf=true", repository, tmp_path / "crlf")
    assert contents(generate(tmp_path / "from crlf", tmp_path / "crlf")) == expected


def test_generating_into_an_existing_folder_keeps_what_is_there(tmp_path):
    project = tmp_path / "out/acme"
    mine = {
        ".env": b"my-service",
        ".git/index": b"\xff",
        ".github/CODEOWNERS": b"x",
        "src/acme/a.py": b"",
    }
    for name, data in mine.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(data)
    cookiecutter(tmp_path / "out", ROOT, "--overwrite-if-exists", project_name="Acme")
    assert mine.items() <= contents(project).items()
    assert (project / "src/acme/service.py").exists()


def test_cruft_brings_a_template_change_and_keeps_the_users_edit(repository, tmp_path):
    def append(path, text):
        path.write_text(path.read_text() + text)

    answers = json.dumps({"project_name": "Acme Agent"})
    tool("cruft", "create", repository, "-y", "--extra-context", answers, cwd=tmp_path)
    project = tmp_path / "acme-agent"
    settings = project / "src/acme_agent/settings.py"
    settings.write_text(settings.read_text().replace("Field(8000", "Field(9000"))
    commit(project)
    append(repository / SERVICE.name / "src/my_service/settings.py", "NEW = 1  # [agent]\n")
    commit(repository)

    tool("cruft", "update", "-y", cwd=project)
    assert "Field(9000" in settings.read_text()
    assert settings.read_text().endswith("NEW = 1\n")
    assert not list(project.rglob("*.rej"))
