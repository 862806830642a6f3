"""A service to point the page at, and what a user does on the page."""

import json
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from playwright.sync_api import expect

from ..support import running

ANSWER = "inside one budget for the whole request."
DONE = ("done", {"finish_reason": "stop", "messages": [{"role": "assistant", "content": "Yes"}]})


@dataclass
class Service:
    process: Popen
    url: str
    folder: Path
    unused_keys: list[str]

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def serving(command, folder, **env):
    keys = [f"key-{number}" for number in range(100)]
    patient = {"APP_REQUEST_BUDGET": "60", "APP_MODEL_IDLE_TIMEOUT": "60"}
    env = {"APP_API_KEYS": ",".join(keys), **patient, **env}
    with running(command, "demo", cwd=folder, env=env) as (process, url):
        yield Service(process, url, folder, keys)


def frames(*events, first_id=None):
    return "".join(
        ("" if first_id is None else f"id: {first_id + n}\n")
        + f"event: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n"
        for n, (name, data) in enumerate(events)
    )


def streams(*events):
    return lambda route: route.fulfill(body=frames(*events))


def answers(text):
    return streams(("token", {"text": text}), DONE)


def refuses(status, code):
    return lambda route: route.fulfill(status=status, json={"code": code, "detail": "the reason"})


def is_down(route):
    route.abort("connectionrefused")


class Tab:
    def __init__(self, page, service):
        self.page, self.service, self.key = page, service, service.unused_keys.pop()
        self.box = page.get_by_label("Message", exact=True)
        self.picker = page.get_by_label("Conversation")
        self.questions, self.answers = page.locator(".user"), page.locator(".assistant")
        self.messages, self.notices = page.locator("#list"), page.locator("#notices")
        self.outcome, self.calls = page.locator("#outcome"), page.locator("#calls li")
        self.posted = []
        self._mocks = {}
        # A request from a page that is already loaded can slip past a new route, so there is one.
        page.route(lambda url: "/v1/" in url or url.endswith("/config"), self._route)
        page.goto(service.url)
        expect(page.locator("#scenarios")).to_be_visible()
        self.enter_key(self.key)

    def mock(self, method, ending, *handlers):
        """Each handler takes one request whose path ends like this. Later ones are not mocked."""
        self._mocks[method, ending] = list(handlers)

    def _route(self, route):
        request = route.request
        if request.method == "POST":
            self.posted.append(request)
        for (method, ending), handlers in self._mocks.items():
            if handlers and method == request.method and request.url.split("?")[0].endswith(ending):
                return handlers.pop(0)(route)
        return route.continue_()

    def call(self, method, path, body=None):
        """As another client with the same key."""
        headers = {"authorization": f"Bearer {self.key}"}
        url = f"{self.service.url}/v1/{path}"
        reply = self.page.request.fetch(url, method=method, headers=headers, data=body)
        assert reply.ok, reply.text()
        return reply.json()

    def until(self, condition):
        """Unlike a sleep, this lets the mocks run."""
        for _ in range(1000):
            if condition():
                return
            self.page.wait_for_timeout(20)
        raise AssertionError("the condition never held")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.box.focus()

    def say(self, text):
        expect(self.button("Send")).to_be_enabled()
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        self.say(text)
        expect(self.outcome).to_contain_text("done")

    def states(self):
        return [row.get_attribute("data-state") for row in self.calls.all()]
