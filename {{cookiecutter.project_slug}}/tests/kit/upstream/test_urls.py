import httpx
import pytest

from my_service.kit.upstream.urls import extend

BASE = httpx.URL("http://host/v1/?key=k")


def test_a_path_and_a_query_are_added_as_text():
    url = extend(BASE, "/a b/é?#\r\n%2F", "q=x%26y")
    assert url.raw_path == b"/v1/a%20b/%C3%A9%3F%23%0D%0A%2F?key=k&q=x%26y"
    assert url == httpx.URL(str(url))
    assert extend(BASE, "") == BASE == "http://host/v1/?key=k"


@pytest.mark.parametrize("path", ["..", "a/../../b", "%2e%2e/b"])
def test_a_path_cannot_climb_out(path):
    with pytest.raises(ValueError, match="climb"):
        extend(BASE, path)
