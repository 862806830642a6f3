"""A front end of someone else's, in a real browser."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ..support import running

pytestmark = pytest.mark.xdist_group("page")

CALL_FROM_A_PAGE = """async ([url, key]) => {
    const headers = {authorization: `Bearer ${key}`, "content-type": "application/json"};
    const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], stream: true});
    try {
        const reply = await fetch(`${url}/v1/chat`, {method: "POST", headers, body});
        const done = (await reply.text()).includes("event: done");
        return [reply.status, done, reply.headers.has("x-request-id")];
    } catch {
        return "blocked";
    }
}"""


def test_a_front_end_on_another_origin_may_call_only_if_it_is_listed(browser, command, tmp_path):
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site, browser.new_page() as page:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        listed, other = (f"http://{host}:{site.server_port}" for host in ("localhost", "127.0.0.1"))
        env = {"APP_API_KEYS": "key", "APP_CORS_ORIGINS": listed}
        with running(command, "demo", cwd=tmp_path, env=env) as (_, url):
            page.goto(listed)
            assert page.evaluate(CALL_FROM_A_PAGE, [url, "key"]) == [200, True, True]
            assert page.evaluate(CALL_FROM_A_PAGE, [url, "wrong"]) == [401, False, True]
            page.goto(other)
            assert page.evaluate(CALL_FROM_A_PAGE, [url, "key"]) == "blocked"
        site.shutdown()
