"""The durable kind: stored conversations, runs and approvals."""

import pytest
from playwright.sync_api import expect

from .support import ANSWER, DONE, frames, is_down, refuses

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture
def service(durable):
    return durable


def stored_questions(tab, conversation):
    messages = tab.call("GET", f"conversations/{conversation}")["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def statuses(tab):
    return [run["status"] for run in tab.call("GET", "runs")["runs"]]


def arrives_but_the_reply_is_lost(route):
    assert route.fetch().status == 202
    route.abort()


def test_a_conversation_outlives_a_reload_belongs_to_its_key_and_can_be_deleted(tab):
    tab.ask("Remember <b>this</b>")
    tab.page.reload()
    expect(tab.answers).to_contain_text(ANSWER)
    expect(tab.picker.locator(":checked")).to_have_text("Remember <b>this</b>")

    tab.enter_key(tab.service.unused_keys.pop())
    expect(tab.messages).to_be_empty()
    expect(tab.picker.locator("option")).to_have_count(1)

    tab.enter_key(tab.key)
    tab.picker.select_option(label="Remember <b>this</b>")
    expect(tab.answers).to_contain_text(ANSWER)
    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.button("Delete").click()
    expect(tab.picker.locator("option")).to_have_count(1)
    expect(tab.messages).to_be_empty()
    assert tab.call("GET", "conversations")["conversations"] == []


def test_a_reload_picks_up_an_answer_and_stop_cancels_its_run(tab):
    tab.say("Please stall")
    expect(tab.answers).to_contain_text("Let me think")
    tab.page.reload()
    expect(tab.answers).to_have_text(["Let me think about"])
    expect(tab.questions).to_have_text(["Please stall"])
    expect(tab.messages).not_to_contain_text("No answer")
    tab.button("Stop").click()
    expect(tab.messages).to_contain_text("Stopped.")
    assert statuses(tab) == ["cancelled"]


def test_nothing_is_sent_to_a_conversation_that_is_not_on_the_screen(tab):
    conversation, held = tab.call("POST", "conversations")["id"], []
    tab.page.reload()
    tab.mock("GET", conversation, held.append, refuses(503, "unavailable"), held.append)
    tab.picker.select_option(conversation)
    tab.until(lambda: held)
    tab.box.fill("Please stall")
    tab.box.press("Enter")  # While it loads.
    tab.button("Stop").click()
    tab.button("Retry").click()
    expect(tab.notices).to_contain_text("This chat did not load")
    tab.box.press("Enter")  # After it has failed to.
    expect(tab.box).to_have_value("Please stall")
    assert tab.posted == []

    tab.button("Retry").click()
    tab.until(lambda: len(held) == 2)
    tab.button("New chat").click()
    held[1].fulfill(json={"messages": [{"role": "user", "content": "Too late"}]})
    tab.box.press("Enter")
    expect(tab.answers).to_contain_text("Let me think")
    expect(tab.questions).to_have_text(["Please stall"])
    assert stored_questions(tab, tab.picker.input_value()) == ["Please stall"]
    assert stored_questions(tab, conversation) == []


@pytest.mark.parametrize("then", ["Retry", "reload"])
def test_a_message_whose_reply_was_lost_counts_once(tab, then):
    tab.mock("POST", "/runs", arrives_but_the_reply_is_lost)
    tab.say("Please stall")
    expect(tab.notices).to_contain_text("cannot be reached")
    tab.page.reload() if then == "reload" else tab.button("Retry").click()
    expect(tab.answers).to_contain_text("Let me think")
    expect(tab.questions).to_have_text(["Please stall"])
    expect(tab.box).to_have_value("")
    assert statuses(tab) == ["running"]
    tab.button("Stop").click()
    expect(tab.messages).to_contain_text("Stopped.")


def test_stop_frees_the_page_of_a_frozen_service_and_cancels_the_run_when_it_wakes(tab):
    tab.say("Please stall")
    expect(tab.answers).to_contain_text("Let me think")
    with tab.service.frozen():
        tab.button("Stop").click()
        expect(tab.button("Send")).to_be_enabled()
        expect(tab.messages).to_contain_text("Asking the service to stop")
    expect(tab.messages).to_contain_text("Stopped.")

    with tab.service.frozen():  # This time, before it has accepted the message.
        tab.say("Now stall again")
        tab.button("Stop").click()
        expect(tab.box).to_have_value("Now stall again")
    expect(tab.questions).to_have_text(["Please stall", "Now stall again"])
    expect(tab.box).to_have_value("")
    assert statuses(tab) == ["cancelled", "cancelled"]


def test_a_broken_stream_resumes_and_a_restart_drops_what_came_before(tab):
    resumed_after = []

    def sends(body):
        def handler(route):
            resumed_after.append(route.request.headers["last-event-id"])
            route.fulfill(body=body)

        return handler

    first = frames(("token", {"text": "Old"}), first_id=1) + frames(("error", {"code": "any"}))
    second = frames(("restart", {}), ("token", {"text": "New"}), DONE, first_id=2)
    tab.mock("GET", "/events", sends(first), is_down, sends(second))
    tab.ask("Hello")
    expect(tab.messages).to_have_text("HelloNew")
    expect(tab.notices).to_be_empty()
    assert resumed_after == ["0", "1"]


def test_older_clicked_twice_lists_each_conversation_once(tab):
    made = [tab.call("POST", "conversations")["id"] for _ in range(52)]
    tab.page.reload()
    tab.button("Older").dblclick()
    expect(tab.button("Older")).to_be_hidden()
    listed = tab.picker.locator("option").evaluate_all("all => all.map((each) => each.value)")
    assert listed == ["", *reversed(made)]


@pytest.mark.parametrize(("choice", "state"), [("Approve", "done"), ("Refuse", "failed")])
def test_a_tool_waits_for_approval_across_a_reload(tab, choice, state):
    tab.button("Approval").click()
    expect(tab.outcome).to_have_text("waiting for approval")
    tab.page.reload()
    expect(tab.outcome).to_have_text("waiting for approval")
    [run] = tab.call("GET", "runs")["runs"]
    assert tab.page.locator(".approval pre").text_content() == run["approvals"][0]["arguments"]

    tab.mock("POST", run["approvals"][0]["id"], is_down)
    tab.button(choice).click()
    expect(tab.page.locator(".approval")).to_contain_text("cannot be reached")
    tab.button(choice).click()
    expect(tab.outcome).to_contain_text("done")
    assert tab.states() == ["done", state, "done"]
    expect(tab.page.locator(".approval")).to_have_count(0)
    assert bool(tab.calls.nth(1).locator(".detail").text_content())  # Its progress, or the refusal.
