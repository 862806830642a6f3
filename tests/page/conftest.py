"""The chat page in headless Chromium. Screenshots are left in each test's temporary folder."""

import pytest
from playwright.sync_api import expect, sync_playwright

from ..support import program
from .support import Tab, serving

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def agent(command, tmp_path_factory):
    with serving(command, tmp_path_factory.mktemp("page")) as service:
        yield service


@pytest.fixture(scope="package")
def durable(durable_command, tmp_path_factory):
    with serving(durable_command, tmp_path_factory.mktemp("page"), APP_RUN_BUDGET="60") as service:
        yield service


@pytest.fixture
def service(agent):
    return agent


@pytest.fixture
def tab(service, browser, tmp_path):
    """The page, with a key that no other test has used."""
    with browser.new_page() as page:
        errors, requested = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: requested.append(request.url))
        yield Tab(page, service)
        page.screenshot(path=tmp_path / "page.png")
    assert not errors
    assert all(each.startswith(service.url) for each in requested)
