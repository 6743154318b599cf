import contextlib
from types import SimpleNamespace

import pytest

from tests.dashboard import browser as real

PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not real.chromium_path():
        pytest.skip("needs Chromium on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with real.chromium() as browser:
        yield browser


@contextlib.contextmanager
def checked_page(browser):
    """A page on which an error of ours, a dialog or a request to another host fails the test."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(PATIENCE_MS)
    faults = []
    local = ("http://127.0.0.1:", "data:", "blob:", "file:")

    def is_ours(error):
        return page.url.startswith("file:") or "tfthroughput/" in error.stack

    page.on("pageerror", lambda error: is_ours(error) and faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda sent: sent.url.startswith(local) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(browser):
    with checked_page(browser) as page:
        yield page


@pytest.fixture(scope="module")
def shared_tab(browser, logs):
    with real.tensorboard(logs) as url, checked_page(browser) as page:
        runs = {file.parent for file in logs.rglob("events.*")}
        real.until(lambda: len(real.names(url)) == len(runs))
        real.open_tab(page, url)
        yield page, url


@pytest.fixture
def tab(shared_tab):
    """One TensorBoard and page for a module's `logs`. `show(run, compare, zoom)` follows a link."""
    page, url = shared_tab
    page.set_viewport_size({"width": 1400, "height": 1000})

    def show(*view):
        real.until(lambda: set(filter(None, view[:2])) <= set(real.names(url)))
        real.frame_of(page).locator("nav").wait_for()
        frame = real.open_tab(page, url, *view)
        runs = [name for name in view[:2] if name]
        real.until(lambda: frame.locator("h2").all_text_contents() == runs)
        frame.wait_for_function(
            "zoomed => document.querySelector('.zoom button:last-child').disabled != zoomed",
            arg=len(view) == 3,
        )
        return frame

    return SimpleNamespace(page=page, url=url, show=show)
