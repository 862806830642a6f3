import subprocess
import sys

import anyio
import psutil
import pytest

from my_service.kit.concurrency.processes import run_killable

from ..support.waiting import eventually, is_gone

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")


def test_output_and_status_come_back(backend):
    big = b"x" * 1_000_000
    assert anyio.run(run_killable, ["cat"], big, backend=backend) == big
    with pytest.raises(subprocess.CalledProcessError):
        anyio.run(run_killable, ["false"], big, backend=backend)


def test_cancelling_kills_the_grandchild_too(backend, tmp_path):
    record = anyio.Path(tmp_path / "pid")

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(
                run_killable, ["sh", "-c", 'sleep 60 & echo $! >"$0"; wait', str(record)]
            )
            while not (await record.exists() and await record.read_text()):  # noqa: ASYNC110
                await anyio.sleep(0.01)
            grandchild = psutil.Process(int(await record.read_text()))
            group.cancel_scope.cancel()
        return grandchild

    grandchild = anyio.run(main, backend=backend)
    eventually(lambda: is_gone(grandchild), timeout=2)
