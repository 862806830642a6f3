import json
import re
import tomllib

import pytest

from .support import (
    KINDS,
    ROOT,
    SERVICE,
    commit,
    contents,
    cookiecutter,
    copy_template,
    follow,
    generate,
    run,
    tool,
)


@pytest.fixture
def repository(tmp_path):
    copy_template(tmp_path / "template.git")
    return tmp_path / "template.git"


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
@pytest.mark.parametrize("example", ["yes", "no"])
def test_any_length_of_name_passes_the_format_check_with_no_marker_left(
    tmp_path, kind, name, example
):
    project = generate(tmp_path / "out", project_name=name, kind=kind, example=example)
    leftovers = rb"\[(agent|storage)(:\w+)?\]| only\] |cookiecutter"
    if example == "no":
        leftovers += rb"|# example|example: (start|end)|remove.example"
    if name != "My Service":
        leftovers += rb"|my[-_]service|My Service"
    assert not [path for path, data in contents(project).items() if re.search(leftovers, data)]
    tool("ruff", "format", "--no-cache", "--diff", cwd=project)
    tool("ruff", "check", "--no-cache", cwd=project)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kit_is_the_same_in_every_project_and_the_owners_part_is_small(tmp_path, kind):
    one = generate(tmp_path / "one", project_name="A", kind=kind) / "src/a"
    other = generate(tmp_path / "other", description="Other", kind=kind, example="no")
    assert contents(one / "kit") == contents(other / "src/acme_agent/kit")
    own = [data for path, data in contents(one).items() if not path.startswith(("kit/", "demo/"))]
    assert sum(data.count(b"\n") for data in own) < (300 if kind == "web" else 500)


@pytest.mark.parametrize("kind", KINDS)
def test_removing_the_example_gives_the_project_that_never_had_it(tmp_path, kind):
    project = generate(tmp_path / "yes", kind=kind)
    kits_tests = contents(project / "tests/kit")
    run("make", "remove-example", cwd=project)
    assert contents(project) == contents(generate(tmp_path / "no", kind=kind, example="no"))
    assert contents(project / "tests/kit") == kits_tests
    assert not (project / "src/acme_agent/search").exists()


def test_removing_the_example_keeps_the_imports_that_the_owner_has_come_to_use(tmp_path):
    package = generate(tmp_path / "out") / "src/acme_agent"
    follow((ROOT / "docs/recipes/upstream.md").read_text(), package)
    with (package / "agent/tools.py").open("a") as tools:
        tools.write('\n\n@tool()\nasync def mine() -> Any:\n    """Mine."""\n')
    run("make", "remove-example", cwd=package.parents[1])
    tool("ruff", "check", "--no-cache", "--select=F", cwd=package)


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
    trace = rb"(?<!session)storage|dbos|sqlal|alembic|postgres|conversation|APP_DATABASE"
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
    settings.write_text(settings.read_text().replace("This service's", "My very"))
    commit(project)
    append(repository / SERVICE.name / "src/my_service/settings.py", "NEW = 1  # [agent]\n")
    commit(repository)

    tool("cruft", "update", "-y", cwd=project)
    assert "My very own" in settings.read_text()
    assert settings.read_text().endswith("NEW = 1\n")
    assert not list(project.rglob("*.rej"))
