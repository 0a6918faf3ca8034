# SPDX-License-Identifier: Apache-2.0
"""The page in Chromium. With SCREENSHOTS=1, pictures go to build/screenshots."""

import os
from contextlib import ExitStack

import pytest

from tests.support import ledgers
from tests.support.browser import NARROW, WIDE, chromium
from tools.fork.project import BUILD


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """No script may fail or break the page's policy, and nothing else is fetched."""
    troubles, documents = [], set()

    def on_console(message):
        if not message.text.startswith("Failed to load resource"):
            troubles.append(message.text)

    def on_request(request):
        if request.is_navigation_request():
            documents.add(request.url)
        elif request.url not in documents:
            troubles.append(request.url)

    with browser.new_page(viewport=WIDE) as opened:
        opened.on("console", on_console)
        opened.on("request", on_request)
        opened.on("dialog", lambda dialog: troubles.append(dialog.message))
        opened.on("pageerror", lambda error: troubles.append(error))
        yield opened
    assert not troubles


@pytest.fixture
def look(page):
    """Returns the text of the page, which must fit a wide window and a narrow one."""

    def at(name=None):
        for size in NARROW, WIDE:
            page.set_viewport_size(size)
            width = size["width"]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert not page.evaluate(_CLIPPED)
            if name and os.environ.get("SCREENSHOTS"):
                path = BUILD / f"screenshots/{name}-{width}.png"
                clip = {"x": 0, "y": 0, "width": width, "height": 2400}
                page.screenshot(path=path, full_page=True, clip=clip)
        return " ".join(page.inner_text("main").split())

    return at


_CLIPPED = """[...document.querySelectorAll(".card")]
    .filter(card => card.scrollWidth > card.clientWidth).map(card => card.innerText)"""


@pytest.fixture
def open_site(tmp_path):
    with ExitStack() as stack:
        own = f"sqlite:///{tmp_path}/page.db"
        yield lambda db_url=own, **settings: stack.enter_context(
            ledgers.site(db_url, **settings)
        )


@pytest.fixture
def site(open_site):
    return open_site()
