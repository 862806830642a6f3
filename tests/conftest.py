import shutil

import pytest

pytest.register_assert_rewrite("tests.support")

from .support import generate, install  # noqa: E402


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    """The default kind, installed from a wheel with no extras. Its source is then deleted."""
    folder = tmp_path_factory.mktemp("installed")
    project = generate(folder / "out")
    programs = install(folder / "venv", project)
    shutil.rmtree(project)
    return programs / "acme-agent"


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")
