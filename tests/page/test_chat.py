"""The key, the message in flight and the timeline."""

import pytest
from playwright.sync_api import expect

from ..support import eventually, logged
from .support import ANSWER, DONE, Tab, answers, is_down, refuses, serving, streams

pytestmark = pytest.mark.xdist_group("page")


def test_the_scenarios_end_as_their_names_say_and_a_tool_gives_its_reason(
    browser, command, tmp_path
):
    env = {"APP_REQUEST_BUDGET": "6", "APP_MODEL_IDLE_TIMEOUT": "2"}
    with serving(command, tmp_path, **env) as service, browser.new_page() as page:
        tab, partly = Tab(page, service), "done, but 1 call did not succeed"
        for scenario, state, reason in [
            ("Slow tool", "timed_out", "call_timeout"),
            ("Failing tool", "failed", "500"),
        ]:
            tab.button(scenario).click()
            expect(tab.outcome).to_have_text(partly)
            assert tab.states() == ["done", "done", state, "done", "done"]
            expect(tab.calls.nth(2).locator(".detail")).to_contain_text(reason)
            expect(page.locator(".tool.failed").last).to_contain_text(reason)
        tab.button("Stalled model").click()
        expect(tab.outcome).to_have_text("call timeout")
        assert tab.states() == ["timed_out"]
        tab.button("Spent budget").click()
        expect(tab.outcome).to_have_text("budget exceeded")
        assert "cancelled" in tab.states()


def test_a_new_key_gets_an_empty_chat_and_the_same_key_changes_nothing(tab):
    tab.mock("POST", "/chat", answers("Yes"))
    tab.ask("A secret")
    tab.box.fill("A secret draft")
    tab.enter_key(f" {tab.key} ")
    expect(tab.questions).to_have_text(["A secret"])
    expect(tab.box).to_have_value("A secret draft")
    tab.say("Please stall")  # The answer is still on its way when the key changes.
    expect(tab.answers.last).to_contain_text("Let me think")
    tab.box.fill("A secret draft")

    tab.enter_key("other")
    expect(tab.messages).to_be_empty()
    expect(tab.box).to_have_value("")
    expect(tab.calls).to_have_count(0)
    tab.mock("POST", "/chat", answers("Yes"))
    tab.ask("Hello")
    assert tab.posted[-1].headers["authorization"] == "Bearer other"
    assert tab.posted[-1].post_data_json["messages"] == [{"role": "user", "content": "Hello"}]
    kept = tab.page.evaluate("JSON.stringify([sessionStorage, localStorage.length])")
    assert "secret" not in kept
    assert kept.endswith(",0]")


def test_a_message_that_is_not_accepted_is_kept_and_has_no_model_row(tab):
    failures = [
        (is_down, "The service cannot be reached"),
        (refuses(401, "unauthorized"), "does not accept this API key"),
        (refuses(404, "not_found"), "cannot find it: the reason"),
        (refuses(409, "conflict"), "cannot do that now: the reason"),
        (refuses(429, "usage_limit"), "limit on usage was reached: the reason"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), "status 502"),
    ]
    tab.mock("POST", "/chat", *(handler for handler, _ in failures), answers("Yes"))
    tab.say("Hello")
    for _, words in failures:
        expect(tab.notices).to_contain_text(words)
        expect(tab.box).to_have_value("Hello")
        expect(tab.outcome).to_have_text("not sent")
        assert (tab.calls.count(), tab.questions.count()) == (0, 0)
        tab.button("Retry").click()
    expect(tab.answers).to_have_text(["Yes"])
    expect(tab.questions).to_have_text(["Hello"])
    expect(tab.box).to_have_value("")
    expect(tab.notices).to_be_empty()


def test_each_trouble_with_the_key_says_what_to_do(tab):
    tab.box.fill("Hello")
    for key, words in [
        ("", "needs an API key. Enter yours"),
        ("wrong", "does not accept this API key. Check it"),
        (f"\u201c{tab.key}\u201d", "curly quote"),
    ]:
        tab.enter_key(key)
        tab.box.press("Enter")
        expect(tab.notices).to_contain_text(words)
    tab.enter_key(tab.key)
    tab.box.press("Enter")
    expect(tab.questions).to_have_text(["Hello"])
    expect(tab.calls.nth(1)).to_contain_text("search")


def test_stop_by_keyboard_cancels_the_work(tab):
    left = logged(tab.service.folder).count("client_left")
    tab.say("Please stall")
    expect(tab.answers).to_contain_text("Let me think")
    tab.page.keyboard.press("Escape")
    expect(tab.outcome).to_have_text("stopped")
    assert tab.states() == ["cancelled"]
    eventually(lambda: logged(tab.service.folder).count("client_left") > left)


def test_stop_works_while_the_service_is_frozen(tab):
    with tab.service.frozen():
        tab.say("Hello")
        tab.button("Stop").click()
        expect(tab.outcome).to_have_text("stopped")
        expect(tab.button("Send")).to_be_enabled()
        expect(tab.box).to_have_value("Hello")


def test_a_first_load_that_fails_is_shown_and_does_not_lock_the_page(tab):
    tab.mock("GET", "/config", is_down)
    tab.mock("POST", "/chat", answers("Yes"))
    tab.page.reload()
    expect(tab.notices).to_contain_text("settings did not load")
    tab.ask("Hello")
    tab.button("Retry").click()
    expect(tab.page.locator("#scenarios")).to_be_visible()
    expect(tab.notices).to_be_empty()


def test_a_reload_keeps_the_key_the_draft_and_the_messages_with_their_tool_results(tab):
    tab.ask("Hello")
    tab.box.fill("  Half a thought")
    tab.page.reload()
    expect(tab.page.get_by_label("API key")).to_have_value(tab.key)
    expect(tab.answers).to_contain_text(ANSWER)
    expect(tab.box).to_have_value("  Half a thought")
    tab.box.press("Enter")
    expect(tab.calls.nth(1)).to_contain_text("search")
    roles = [message["role"] for message in tab.posted[-1].post_data_json["messages"]]
    assert roles == ["user", "assistant", "tool", "tool", "tool", "assistant", "user"]

    tab.button("New chat").click()
    tab.page.reload()
    expect(tab.page.get_by_text("Ask something")).to_be_visible()


def test_an_empty_answer_trimming_progress_and_a_cut_stream_are_all_said(tab):
    call = ("tool_call", {"id": "1", "name": "export", "arguments": "{}"})
    progress = ("progress", {"id": "1", "text": "3 of 7 files"})
    tab.mock("POST", "/chat", streams(("trimmed", {"messages": 4}), DONE), streams(call, progress))
    tab.ask("Hello")
    expect(tab.messages).to_contain_text("answer was empty")
    expect(tab.messages).to_contain_text("The oldest 4 messages were not sent")
    tab.say("Export")
    expect(tab.page.locator(".error")).to_contain_text("The connection was lost")
    expect(tab.calls.last).to_contain_text("3 of 7 files")


def test_the_page_works_under_a_prefix(browser, command, tmp_path):
    with serving(command, tmp_path, APP_ROOT_PATH="/bot") as service, browser.new_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        service.url += "/bot/"
        tab = Tab(page, service)
        tab.say("Please stall")
        expect(tab.answers).to_contain_text("Let me think")
        assert all(url.startswith(service.url) for url in requested)
