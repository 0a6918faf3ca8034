# SPDX-License-Identifier: Apache-2.0
"""Reads what the user docs show. A reader that finds nothing fails, so that a page
which is reworded cannot leave a test with nothing to check."""

import json
import re
from functools import cache

from markdown_it import MarkdownIt

from tools.fork.project import ROOT


class Text:
    """A page, one of its sections, or several pages."""

    def __init__(self, tokens):
        self._tokens = tokens

    def section(self, heading):
        """Up to the next heading of any level."""
        starts = [i for i, t in enumerate(self._tokens) if t.type == "heading_open"]
        (found,) = (
            self._tokens[start:end]
            for start, end in zip(starts, [*starts[1:], None], strict=True)
            if self._tokens[start + 1].content == heading
        )
        return Text(found)

    def rows(self, header):
        """The cells of each table whose first header matches, as Markdown."""
        tables = []
        for before, token in zip(self._tokens, self._tokens[1:], strict=False):
            if token.type == "table_open":
                tables.append([])
            elif token.type == "tr_open":
                tables[-1].append([])
            elif before.type in ("th_open", "td_open"):
                tables[-1][-1].append(token.content)
        return some(
            row
            for head, *rows in tables
            if re.fullmatch(header, head[0])
            for row in rows
        )

    def names(self, header, column=0):
        """The code in one column of those tables."""
        return {*some(name for row in self.rows(header) for name in code(row[column]))}

    def blocks(self, *languages):
        """An indented block has the language ""."""
        return some(
            token.content
            for token in self._tokens
            if token.type in ("fence", "code_block") and token.info in languages
        )

    def json_examples(self):
        return [json.loads(block) for block in self.blocks("json")]

    def spans(self, pattern):
        """The inline code that matches."""
        return {*some(s for s in code(self.prose()) if re.fullmatch(pattern, s))}

    def prose(self):
        return "\n\n".join(t.content for t in self._tokens if t.type == "inline")

    def sentence(self, words):
        """The code in the one sentence that has these words."""
        sentences = re.split(r"(?<=\.)\s+|\n\n", self.prose())
        (found,) = (s for s in sentences if words in " ".join(s.split()))
        return {*some(code(found))}

    def find(self, pattern):
        """In prose and in blocks."""
        whole = "\n".join(token.content for token in self._tokens)
        return {*some(re.findall(pattern, whole))}


def some(items):
    found = list(items)
    assert found, "The docs no longer have what this test reads."
    return found


def code(markdown):
    return re.findall(r"`([^`]+)`", markdown.replace("\n", " "))


@cache
def _parse(path):
    return MarkdownIt().enable("table").parse(path.read_text())


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page(name):
    (path,) = (path for path in PAGES if path.stem == name)
    return Text(_parse(path))


def all_pages(but=None):
    return Text([t for path in PAGES if path.stem != but for t in _parse(path)])


def quoted_in_source(*folders):
    """Every word that is a whole string in the Python there."""
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return {word for f in files for word in re.findall(r'"(\w+)"', f.read_text())}
