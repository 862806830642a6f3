import subprocess
import sys

import pytest


@pytest.fixture
def backend():
    return "asyncio"  # Validation and the schema do not depend on it.


def test_schemathesis_finds_no_500_and_no_undocumented_reply(serve, tmp_path):
    service = serve()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance"
    options = ["--seed=1", "--max-examples=20", "--phases=coverage,fuzzing", f"--checks={checks}"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
    assert service.metric("app_requests_total", outcome="done") > 20
