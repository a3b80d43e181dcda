"""Drives the Chromium on PATH with Playwright, for the tests of the live page."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pytest
from playwright.sync_api import Page, sync_playwright

_TIMEOUT_MS = 30_000
_TEXT_ONCE_READY = """wanted => {
    const text = document.body.innerText;
    const ready = document.readyState === "complete" && document.body.getAttribute("aria-busy") !== "true";
    return ready && text.includes(wanted) && [text];
}"""
_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


class Browser:
    """One tab, whose methods wait for the live page to render and return its visible text."""

    def __init__(self, page: Page) -> None:
        self.page = page

    def evaluate(self, expression: str) -> Any:
        return self.page.evaluate(expression)

    def open(self, url: str) -> str:
        self.page.goto(url)
        return self.text()

    def text(self, containing: str = "") -> str:
        """Waits until the page is not `aria-busy`, and shows `containing`."""
        found = self.page.wait_for_function(_TEXT_ONCE_READY, arg=containing, timeout=_TIMEOUT_MS)
        return str(found.json_value()[0])

    def enter(self, text: str) -> str:
        """Types into the element that has the focus, and presses Enter."""
        self.page.keyboard.insert_text(text)
        self.page.keyboard.press("Enter")
        return self.text()


@contextmanager
def open_browser() -> Iterator[Browser]:
    """Starts a headless Chromium that reaches loopback only. Skips the test if Chromium is not installed.

    Playwright occupies this thread's event loop until the block ends, so no async test can run inside it.
    """
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("no chromium on PATH; scripts/install-test-tools installs it when run as root")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_FLAGS)) as chromium,
    ):
        yield Browser(chromium.new_page())


def page_text(url: str) -> str:
    """The page's visible text once it has rendered."""
    with open_browser() as browser:
        return browser.open(url)
