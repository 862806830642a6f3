"""Layout, the direction of text, and Markdown."""

import pytest
from playwright.sync_api import expect

from .support import DONE, answers, is_down, streams

pytestmark = pytest.mark.xdist_group("page")

# The last is a window of 1280 by 720 at 200% zoom.
SIZES = [(390, 720), (320, 568), (667, 331), (640, 360)]

SMALL_CONTROLS = """() => [...document.querySelectorAll("button, input, select, textarea, a")]
    .filter((control) => control.checkVisibility())
    .filter((control) => Math.min(control.offsetWidth, control.offsetHeight) < 44)
    .map((control) => control.outerHTML)"""

LEFT_EDGES = """(element, words) => words.map((word) => {
    const node = document.createTreeWalker(element, NodeFilter.SHOW_TEXT).nextNode();
    const range = new Range();
    range.setStart(node, node.data.indexOf(word));
    range.setEnd(node, node.data.indexOf(word) + word.length);
    return range.getBoundingClientRect().left;
})"""

# Sends a piece in each task, and counts the characters that are put on the page.
STREAM_MARKDOWN = """async (pieces) => {
    const { Markdown } = await import("./page/markdown.js");
    const box = document.querySelector("#list").appendChild(document.createElement("div"));
    let drawn = 0;
    new MutationObserver((changes) => changes.forEach(({ addedNodes }) =>
        addedNodes.forEach((node) => drawn += node.textContent.length)
    )).observe(box, { childList: true });
    // With no pause between draws, a slow machine and a fast one do the same work.
    const [markdown, timer] = [new Markdown(box), window.setTimeout];
    let due;
    window.setTimeout = (draw) => { due = draw; return 1; };
    for (const piece of pieces) {
        markdown.append(piece);
        due();
    }
    window.setTimeout = timer;
    const streamed = box.innerHTML;
    markdown.end();
    await null;
    return { drawn, same: streamed === box.innerHTML };
}"""


@pytest.fixture
def service(request):
    return request.getfixturevalue(getattr(request, "param", "agent"))


@pytest.mark.parametrize("service", ["durable"], indirect=True)  # It has the most controls.
def test_everything_can_be_read_and_pressed_on_a_small_screen(tab, tmp_path):
    page = tab.page
    tab.button("Failing tool").click()
    expect(tab.outcome).to_contain_text("done")
    tab.mock("POST", "/runs", is_down)
    tab.say("Hello")
    expect(tab.button("Retry")).to_be_visible()
    for width, height in SIZES:
        page.set_viewport_size({"width": width, "height": height})
        assert page.locator("#messages").bounding_box()["height"] >= 160
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(SMALL_CONTROLS) == []
        for part in (page.locator(".tool.failed"), tab.notices, tab.button("Send")):
            part.evaluate("part => part.scrollIntoView({block: 'center'})")
            expect(part).to_be_in_viewport(ratio=0.99)
        page.screenshot(path=tmp_path / f"{width}x{height}.png", full_page=True)


def test_the_timeline_hides_no_row_on_a_small_screen(tab):
    calls = [("tool_call", {"id": str(n), "name": "search", "arguments": "{}"}) for n in range(9)]
    failed = {"id": "0", "name": "search", "outcome": "failed", "content": "Error: " + "why " * 20}
    tab.mock("POST", "/chat", streams(*calls, ("tool_result", failed), DONE))
    tab.ask("Hello")
    for width, height in SIZES:
        tab.page.set_viewport_size({"width": width, "height": height})
        assert tab.page.locator("#calls").evaluate("list => list.scrollHeight <= list.clientHeight")
        tab.calls.nth(1).evaluate("row => row.scrollIntoView({block: 'center'})")
        expect(tab.calls.nth(1)).to_be_in_viewport(ratio=0.99)


def test_text_is_shown_and_sent_as_it_was_typed(tab):
    for words in (["שלום", "Python", "עולם"], ["مرحبا", "Python", "عالم"]):
        tab.mock("POST", "/chat", answers(" ".join(words)))
        tab.ask(" ".join(words))
        for shown in (tab.questions.last, tab.answers.last):
            first, second, third = shown.evaluate(LEFT_EDGES, words)
            assert first > second > third
    code = "    if ready:\n        go()\n"
    tab.mock("POST", "/chat", answers("Yes"))
    tab.ask(code)
    assert tab.posted[-1].post_data_json["messages"][-1]["content"] == code
    assert tab.questions.last.inner_text() == code


def test_markdown_is_drawn_and_can_neither_run_nor_fetch_anything(tab):
    markup = "<img src=x onerror=alert(1)>\u2028<script>alert(1)</script>"
    text = (
        "# Title\n\n**bold** `main.py` notes.md\n\n| a |\n|--:|\n| 1 |\n\n```\n  <i>\n```\n\n"
        f"{markup}\n\n![chart](https://example.invalid/?secret) ![](data:image/png;base64,AAAA)\n\n"
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) [c](//example.invalid) [d](/docs) "
        '<vbscript:x> [mail](mailto:a@example.invalid) [site](http://example.invalid/"onclick="x)'
    )
    call = ("tool_call", {"id": "1", "name": markup, "arguments": markup})
    result = ("tool_result", {"id": "1", "name": markup, "outcome": "failed", "content": markup})
    tab.mock("POST", "/chat", streams(call, result, ("token", {"text": text}), DONE))
    tab.ask(markup)
    expect(tab.answers.locator("h1, strong, pre")).to_have_text(["Title", "bold", "<i>"])
    expect(tab.answers.locator("td")).to_have_css("text-align", "right")
    assert markup in tab.answers.text_content()
    assert tab.page.locator("main :is(img, script, i, [onclick])").count() == 0
    assert tab.answers.locator("a").evaluate_all("links => links.map((link) => link.href)") == [
        "https://example.invalid/?secret",
        "mailto:a@example.invalid",
        "http://example.invalid/%22onclick=%22x",
    ]


def test_a_long_answer_is_not_drawn_again_for_each_token(tab):
    text = "Some **bold** words.\n\n1. one\n\n2. two\n\n```\ncode\n\nmore\n```\n\n" * 100
    pieces = [text[start : start + 5] for start in range(0, len(text), 5)]
    result = tab.page.evaluate(STREAM_MARKDOWN, pieces)
    assert result["same"]
    assert result["drawn"] < 20 * len(text)  # All of it, each time, would be over 300 times.
