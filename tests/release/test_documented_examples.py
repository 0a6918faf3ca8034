# SPDX-License-Identifier: Apache-2.0
"""The examples in docs/reference/python-api.md print what the page says."""

import doctest

from tools.fork.project import ROOT


def test_the_python_api_page(monkeypatch):
    monkeypatch.chdir(ROOT)
    results = doctest.testfile("docs/reference/python-api.md", module_relative=False)
    assert results.attempted and not results.failed
