import anyio
import pytest

from my_service.kit.concurrency.unwrap import leaves, unwrap_single


def test_a_lone_error_comes_out_of_nested_groups_with_its_cause():
    error = ValueError()
    error.__cause__ = cause = OSError()
    with pytest.raises(ValueError) as caught, unwrap_single():
        raise ExceptionGroup("", [ExceptionGroup("", [error])])
    assert caught.value is error
    assert (error.__cause__, error.__context__) == (cause, None)


def test_several_errors_stay_a_group():
    errors = [ValueError(), KeyError()]
    with pytest.raises(ExceptionGroup) as caught, unwrap_single():
        raise ExceptionGroup("", [errors[0], ExceptionGroup("", [errors[1]])])
    assert leaves(caught.value) == errors


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_exits_come_out_bare(kind):
    with pytest.raises(kind), unwrap_single():
        raise BaseExceptionGroup("", [ValueError(), kind()])


@pytest.mark.anyio
@pytest.mark.parametrize(("failures", "expected"), [(1, ValueError), (2, ExceptionGroup)])
async def test_a_cancellation_beside_the_errors_changes_nothing(failures, expected):
    async def fail_when_cancelled():
        try:
            await anyio.sleep_forever()
        finally:
            raise ValueError

    with anyio.CancelScope() as outer, pytest.raises(expected), unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            for _ in range(failures):
                group.start_soon(fail_when_cancelled)
            await anyio.wait_all_tasks_blocked()
            outer.cancel()
