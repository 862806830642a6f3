import socket
from contextlib import asynccontextmanager

import anyio
import pytest

from ..fixture import app as app_module
from ..support.opening import opening_too
from ..support.waiting import eventually, takes


def refusal(service):
    assert service.wait() == 2
    [line] = service.log.splitlines()
    return line


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"call_timeout": "soon"}, "APP_CALL_TIMEOUT"),
        ({"host": "0.0.0.0"}, "APP_API_KEYS"),
        ({"sources": None}, "APP_SOURCES must be set"),
        ({"env": {"ALL_PROXY": "socks5://127.0.0.1:1"}}, "ALL_PROXY"),
    ],
)
def test_a_bad_setting_is_one_line_that_names_it(serve, settings, words):
    assert words in refusal(serve(ready=False, **settings))


def test_a_port_in_use_is_one_line(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = refusal(serve(ready=False, port=taken.getsockname()[1]))
    assert "APP_PORT" in line
    assert "in use" in line


def open_a_pool_that_is_refused():
    async def connect(runtime):
        [key] = runtime.settings.api_keys
        raise ConnectionRefusedError(f"db://me:hunter2@host with {key.get_secret_value()}\nmore")

    app_module.open_resources = opening_too(connect)


def test_a_resource_that_fails_to_open_is_one_line_that_says_where(serve):
    line = refusal(serve(open_a_pool_that_is_refused, ready=False, api_keys="the-key"))
    assert line.startswith("fixture: cannot start: test_start_up.py, line ")
    assert line.endswith(": ConnectionRefusedError: db://***@host with ***")


def open_a_pool_that_hangs():
    @asynccontextmanager
    async def earlier_pool():
        try:
            yield
        finally:
            await anyio.sleep(0.05)
            await anyio.Path("closed").touch()

    async def connect(runtime):
        await runtime.start("job", anyio.sleep_forever)
        await runtime.enter(earlier_pool())
        await anyio.Path("opening").touch()
        await anyio.sleep_forever()

    app_module.open_resources = opening_too(connect)


def test_it_is_not_serving_while_a_resource_opens_and_a_signal_ends_the_wait(serve):
    service = serve(open_a_pool_that_hangs, ready=False, drain_timeout=60)
    eventually((service.folder / "opening").exists)
    with takes(0):
        service.signal()
        assert service.wait() == 0
    assert not service.lines("serving")
    assert (service.folder / "closed").exists()
