import shutil

import pytest

pytest.register_assert_rewrite("tests.support")

from .support import generate, install  # noqa: E402


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("agent"), "agent")


@pytest.fixture(scope="session")
def durable_command(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("durable"), "durable-agent")


def installed(folder, kind):
    """From a wheel, with no extras. The source is then deleted."""
    project = generate(folder / "out", kind=kind)
    programs = install(folder / "venv", project)
    shutil.rmtree(project)
    return programs / "acme-agent"


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")
