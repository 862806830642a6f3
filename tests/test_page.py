"""The chat page in headless Chromium. Screenshots are left in the test's temporary folder."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from .support import eventually, logged, program, running

pytestmark = pytest.mark.xdist_group("page")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(request, browser, tmp_path):
    command = request.getfixturevalue(getattr(request, "param", "command"))
    env = {"APP_API_KEYS": "key", "APP_REQUEST_BUDGET": "6", "APP_MODEL_IDLE_TIMEOUT": "2"}
    with running(command, "demo", cwd=tmp_path, env=env) as (_, url), browser.new_page() as page:
        errors, requested = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        page.get_by_label("API key").fill("key")
        yield page
        page.screenshot(path=tmp_path / "page.png")
    assert not errors
    assert all(each.startswith(url) for each in requested)


def states(page):
    return [row.get_attribute("data-state") for row in page.locator("#calls li").all()]


def say(page, text):
    page.get_by_label("Message", exact=True).focus()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_the_scenarios_end_as_their_names_say(page):
    for scenario, outcome, expected in [
        ("Slow tool", "done", ["done", "done", "timed_out", "done", "done"]),
        ("Stalled model", "call_timeout", ["timed_out"]),
        ("Failing tool", "done", ["done", "done", "failed", "done", "done"]),
        ("Spent budget", "budget_exceeded", None),
    ]:
        page.get_by_role("button", name=scenario).click()
        expect(page.locator("#outcome")).to_have_text(outcome)
        assert states(page) == expected if expected else "cancelled" in states(page)


def test_stop_by_keyboard_cancels_the_work_on_a_phone(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 720})
    say(page, "Please stall")
    expect(page.locator(".assistant")).to_contain_text("Let me think")
    page.keyboard.press("Escape")
    expect(page.locator("#outcome")).to_have_text("stopped")
    assert states(page) == ["cancelled"]
    eventually(lambda: "client_left" in logged(tmp_path))
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_wrong_key_is_explained_and_model_text_stays_text(page):
    markup = "<img src=x onerror=alert(1)>\u2028<b>"
    events = [("tool_call", {"id": "1", "name": markup, "arguments": markup})]
    events += [("token", {"text": markup}), ("done", {"finish_reason": "stop"})]
    body = "".join(f"event: {n}\ndata: {json.dumps(d, ensure_ascii=False)}\n\n" for n, d in events)

    def answer(route):
        right_key = route.request.headers["authorization"] == "Bearer key"
        route.fulfill(body=body) if right_key else route.continue_()

    page.route("**/v1/chat", answer)
    page.reload()  # A request from a page that is already loaded can slip past a new route.
    page.get_by_label("API key").fill("wrong")
    say(page, "Hello")
    expect(page.locator(".error")).to_contain_text("unauthorized")

    page.get_by_label("API key").fill("key")
    page.get_by_label("Message", exact=True).press("Enter")  # The question was put back.
    expect(page.locator("#outcome")).to_have_text("done")
    assert page.locator(".assistant").last.text_content() == markup
    assert page.locator("main img, main b").count() == 0


@pytest.mark.parametrize("page", ["durable_command"], indirect=True)
def test_a_stored_conversation_is_there_after_a_reload_and_can_be_deleted(page):
    say(page, "Remember <b>this</b>")
    expect(page.locator("#outcome")).to_have_text("done")
    page.reload()
    page.get_by_label("API key").fill("key")
    page.keyboard.press("Tab")
    picker = page.get_by_label("Conversation")
    picker.select_option(label="Remember <b>this</b>")
    expect(page.locator(".assistant").last).to_contain_text("scripted model")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(picker.locator("option")).to_have_count(1)
    expect(page.locator(".assistant")).to_have_count(0)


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
