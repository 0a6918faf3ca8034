# SPDX-License-Identifier: Apache-2.0
"""Every link in the docs, and every page that the source names, leads somewhere."""

import re
import subprocess
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.release.user_docs import PAGES
from tools.fork.project import ROOT


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    tokens = parse(page)
    return {
        re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-")
        for opening, title in zip(tokens, tokens[1:], strict=False)
        if opening.type == "heading_open"
    }


def relative_links(page):
    for block in parse(page):
        for token in block.children or ():
            target = token.attrGet("href") or token.attrGet("src")
            if target and not urlsplit(target).scheme:
                yield target


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `n` rule\n[a](#the-n-rule) [b](#gone) ![c](gone.png)")
    found = {link: resolves(page, link) for link in relative_links(page)}
    assert found == {"#the-n-rule": True, "#gone": False, "gone.png": False}


def test_pages_named_in_source_exist():
    search = ["git", "grep", "-IoE", r"docs/[a-z0-9/_-]+\.(md|png)"]
    mentions = subprocess.check_output(search, cwd=ROOT, text=True).splitlines()
    assert [m for m in mentions if not (ROOT / m.partition(":")[2]).exists()] == []
