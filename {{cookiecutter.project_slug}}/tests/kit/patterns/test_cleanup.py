import anyio
import pytest

from my_service.kit.concurrency.cleanup import bounded_cleanup

from ..support.sweep import run_virtually


async def fail():
    raise OSError


@pytest.mark.parametrize(("step", "logged"), [(anyio.sleep_forever, "gave up"), (fail, "failed")])
def test_bad_cleanup_is_logged_and_leaves_the_error_in_flight(backend, caplog, step, logged):
    async def main():
        try:
            raise KeyError
        finally:
            with bounded_cleanup(1, "the lease"):
                await step()

    with pytest.raises(KeyError):
        run_virtually(main, backend)
    assert f"cleanup of the lease {logged}" in caplog.text
