"""No container engine is needed: the image's steps run outside one."""

import json
import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest

from .support import KINDS, generate, install, program, run, running


@pytest.fixture(scope="module", params=KINDS)
def project(request, tmp_path_factory):
    # YAML reads a bare `yes` as a boolean.
    return generate(
        tmp_path_factory.mktemp("deploy") / "out", project_name="Yes", kind=request.param
    )


def test_the_manifests_are_valid(project):
    validator = Path(sys.executable).with_name("kubernetes-validate")
    output = run(validator, "--strict", project / "deploy/kubernetes.yaml").stdout
    assert output.count("passed") == 2


def test_the_workflow_is_valid(project):
    run(program("actionlint"), project / ".github/workflows/test.yml")


def test_the_compose_file_is_valid(project):
    (project / ".env").write_text("APP_API_KEYS=key\n")
    run(program("docker-compose"), "config", "--quiet", cwd=project, env={"POSTGRES_PASSWORD": "x"})


def test_the_images_install_steps_and_entry_point(tmp_path):
    project, work = generate(tmp_path / "out"), tmp_path / "work"
    work.mkdir()
    env = {"PATH": f"{install(tmp_path / 'base', 'pip')}:/usr/bin:/bin"}
    steps = (project / "Dockerfile").read_text().replace("/opt/venv", str(tmp_path / "venv"))
    instructions = re.findall(r"(?m)^([A-Z]+) (.*)", steps)
    for name, value in instructions:
        if name == "ENV":
            env |= dict(pair.split("=") for pair in value.split())
        elif name == "RUN":
            run("sh", "-c", value, cwd=work, env=env)
        elif name == "COPY" and "--from" not in value:
            *patterns, target = value.split()
            for source in (path for pattern in patterns for path in project.glob(pattern)):
                (work / target).mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, work / target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, work / target)
    shutil.rmtree(work)  # The last stage has only the environment.

    last = dict(instructions)
    assert not last["USER"].startswith(("0", "root"))
    entry_point = json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    env |= {"APP_MODEL_URL": "http://127.0.0.1:1/v1", "APP_MODEL_NAME": "m"}
    assert "APP_API_KEYS" in run(*entry_point, cwd=tmp_path, env=env, check=False).stdout
    env |= {"APP_API_KEYS": "key", "APP_HOST": "127.0.0.1"}
    with running(*entry_point, cwd=tmp_path, env=env) as (process, url):
        assert httpx.get(f"{url}/readyz").status_code == 200
        process.terminate()
        assert process.wait(10) == 0
