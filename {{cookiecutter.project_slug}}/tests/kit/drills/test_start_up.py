import socket

import pytest

from my_service.kit.runtime.settings import REQUIRED


def refusal(service):
    assert service.wait() == 2
    [line] = service.log.splitlines()
    return line


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"call_timeout": "soon"}, "APP_CALL_TIMEOUT"),
        ({"host": "0.0.0.0"}, "APP_API_KEYS"),
        ({REQUIRED[0]: None}, f"APP_{REQUIRED[0].upper()} must be set"),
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
