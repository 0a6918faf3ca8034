# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit calibrate` over stored pairs, whose verdicts have the bet on the seed."""

import json

import numpy as np
import pytest

from tests.support.gonka_fleet import Node, made_up_text
from tests.support.saved_answers import Reply, made_up_result, stand_in_server
from vllm_audit.commands import main
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.wire.request import read_job

LENGTH, NATS = 96, 0.2


def pairs(name, count, seed, follows_seed=True, copy_nats=0):
    rng, made = np.random.default_rng(seed), []
    for _ in range(count):
        text = made_up_text(rng, LENGTH)
        writer = text.real + rng.normal(0, copy_nats / 2**0.5, text.real.shape)
        pair = Node(NATS, follows_seed).pair(text._replace(writer=writer), rng)
        made.append(pair | {"executor": name, "sampler": "v1-cuda"})
    return made


HONEST = pairs("node", 10, seed=0)
SWAPPED = pairs("swapped", 5, seed=1, copy_nats=1.6)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, records, *options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        output = ("--output", "fleet.json") if command == "calibrate" else ()
        return main([command, "a.jsonl", *output, *options]), capsys.readouterr().out

    return run


def cheats(folder, records):
    (folder / "cheats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "--cheat", "cheats.jsonl"


def test_its_figures_are_those_that_check_then_gives(run, tmp_path):
    status, out = run("calibrate", HONEST, *cheats(tmp_path, SWAPPED), "--json")
    summary = json.loads(out)
    assert (status, summary["fitted"]) == (0, 7)

    def by_seed(records):
        return sorted(records, key=lambda each: read_job(each).request.base_seed)

    records = by_seed(HONEST)[:3] + by_seed(SWAPPED)
    options = "--policy", "fleet.json", "--json", "--processes", "1"
    *answers, _ = map(json.loads, run("check", records, *options)[1].splitlines())
    evidence = [answer["distance"]["log10_evidence"] for answer in answers]
    assert summary["held_out"]["log10_evidence"] == pytest.approx(sum(evidence[:3]))

    needed = []
    for start in range(5):
        ledger = Ledger()
        for each in np.roll(evidence[3:], -start):
            ledger.add_evidence(each)
        needed.append(ledger.distance.raised_at * LENGTH)
    (found,) = summary["cheats"]
    assert (found["tokens_to_convict"], found["is_estimate"]) == (np.median(needed), 0)


def test_a_cheat_that_passes_is_no_success(run, tmp_path):
    records = pairs("forger", 1, 2, False) + pairs("close", 2, 3, copy_nats=0.05)
    status, out = run("calibrate", HONEST, *cheats(tmp_path, records))
    rows = [line.split() for line in out.splitlines()]
    assert ["forger", "1", "1", "96"] in rows
    assert ["close", "2", "0", "not", "in", "192"] in rows
    assert status == 3
    assert out.endswith("Do not use this policy:\n  It does not catch close.\n")


def test_a_wide_policy_needs_a_cheat_to_show_its_worth(run):
    status, out = run("calibrate", HONEST, "--margin", "7")
    assert status == 3 and "Try it on one with --cheat" in out


def test_a_policy_that_could_not_be_tested_is_no_success(run):
    failed = {"object": "validation", "verdict": "inconclusive"}

    def answer(body, _):
        if body["policy"]:
            return Reply(failed | {"reason": "self_check_failed"})
        return Reply(made_up_result(body, score=0.1))

    with stand_in_server(answer) as url:
        status, out = run("calibrate", HONEST, "--url", url)
    assert status == 3 and "could not be tested on 3 held-out answers" in out
