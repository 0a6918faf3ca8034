# SPDX-License-Identifier: Apache-2.0
"""The scoreboard's whole path, on real engines with tiny models."""

import re
from importlib import import_module

import pytest

from benchmarks.scoreboard import __main__ as scoreboard
from tests.support.tiny_llama import save_tiny_llama


@pytest.mark.parametrize("name", ["cheats", "forgery", "probe"])
def test_the_other_benchmarks_of_accuracy_import(name):
    assert callable(import_module(f"benchmarks.{name}.__main__").main)


@pytest.mark.slow
def test_it_tells_honest_from_cheap_and_then_resumes(tmp_path, monkeypatch, capsys):
    sold = save_tiny_llama(tmp_path / "sold")
    cheap = save_tiny_llama(tmp_path / "cheap", noise=0.7)
    monkeypatch.setitem(scoreboard.SMALLER, sold, cheap)
    picture = tmp_path / "board.png"
    args = ["--model", sold, "--rows", "vLLM, 16 bits|smaller|forgery"]
    args += ["--cache", str(tmp_path), "--picture", str(picture)]

    scoreboard.main(args)
    table = capsys.readouterr().out
    honest, smaller, forged = (row.split(" | ") for row in table.splitlines()[2:5])
    assert honest[2] == "`ok`"
    assert all(re.match("`(suspect|fraud)`", row[2]) for row in (smaller, forged))
    # Gonka's tape sees the swap, and its similarity prefers forged logprobs.
    assert honest[6].startswith("0 of") and not smaller[6].startswith("0 of")
    own, false = (float(re.search(r"\((.*)\)", r[7])[1]) for r in (smaller, forged))
    assert own < false and forged[7].startswith("0 of")
    assert picture.read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(scoreboard, "measure")
    scoreboard.main(args)
    assert capsys.readouterr().out == table
