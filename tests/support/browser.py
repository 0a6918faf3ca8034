# SPDX-License-Identifier: Apache-2.0
"""Debian's Chromium, under Playwright."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, sync_playwright

from tools.fork import system

WIDE, NARROW = {"width": 1100, "height": 800}, {"width": 360, "height": 740}
_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium() -> Iterator[Browser]:
    system.require("chromium")
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=list(_QUIET))


def follow(link: Locator) -> None:
    """Click it, and wait until all of the next page has come."""
    with link.page.expect_navigation():
        link.click()
