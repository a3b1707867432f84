"""The operator's console in headless Chromium."""

import shutil
from contextlib import closing, contextmanager, nullcontext

import pytest


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def console_page(url, width=1440, height=800, scale=1, browser=None):
    """The page at `url`. A script error or a breach of its content policy fails the test."""
    with (
        chromium() if browser is None else nullcontext(browser) as browser,
        closing(browser.new_context(viewport={"width": width, "height": height}, device_scale_factor=scale)) as context,
    ):
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(url)
        yield page
        assert not errors


def click_point(page, point):
    """`point` is from 0 to 1000 in the agent view."""
    box = page.locator("#agent_view").bounding_box()
    page.mouse.click(box["x"] + box["width"] * point[0] / 1000, box["y"] + box["height"] * point[1] / 1000)
