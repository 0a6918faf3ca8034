# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit check` on a day of a fleet's replays, with no option."""

import json

import numpy as np
import pytest

from tests.support.gonka_fleet import (
    SAMPLING,
    Node,
    made_up_text,
    replay_alone,
    without,
)
from vllm_audit.commands import main

NOISE = 0.35
HONEST = "a", "b", "c", "d"


def day_of(name, node, error=0, count=6):
    """As a tap records them, from requests that leave the sampling to the model."""
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(count):
        text = made_up_text(rng)
        errors = rng.normal(0, error / 2**0.5, text.real.shape)
        record = node.pair(text._replace(writer=text.real + errors), rng)
        yield replay_alone(without(record, *SAMPLING)) | {"executor": name}


@pytest.fixture(scope="module")
def honest():
    return [record for name in HONEST for record in day_of(name, Node(NOISE))]


@pytest.fixture
def check(tmp_path, capsys):
    def run(records, *options):
        path = tmp_path / "day.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        status = main(["check", str(path), "--processes", "1", "--quiet", *options])
        out = capsys.readouterr().out
        if "--json" not in options:
            return status, out
        executors = json.loads(out.splitlines()[-1])["executors"]
        return status, {each["executor"]: each for each in executors}

    return run


def test_a_third_of_the_fleet_cheats_and_the_line_stays(check, honest):
    _, alone = check(honest, "--json")
    assert alone["a"]["fleet_nats"]
    cheats = [record for name in "xy" for record in day_of(name, Node(NOISE), error=1)]
    status, found = check(cheats + honest, "--json")
    assert status == 3
    states = {name: each["state"] for name, each in found.items()}
    assert [states.pop(name) for name in "xy"] == ["suspect"] * 2
    assert set(states.values()) <= {"ok", "not_flagged"}
    assert {each["fleet_nats"] for each in found.values()} == {alone["a"]["fleet_nats"]}


@pytest.mark.slow
def test_a_noisy_fleet_earns_ok(check):
    records = [r for name in "abc" for r in day_of(name, Node(0.97), count=60)]
    assert check(records)[0] == 0


def test_a_fleet_that_is_noisier_than_any_honest_one_is_no_measure(check):
    records = [r for name in "xyz" for r in day_of(name, Node(NOISE), 1.8)]
    _, found = check(records, "--json", "--defaults", json.dumps(SAMPLING))
    assert found["x"]["fleet_nats"]
    assert {each["state"] for each in found.values()} == {"suspect"}


def test_another_draw_is_named_and_only_a_promise_makes_it_fraud(check, honest):
    """Speculation on the older runner takes other numbers from the seed's stream."""
    other = list(day_of("spec", Node(NOISE, follows_seed=False), count=2))
    failed = honest[0] | {"response": {"error": {"message": "Out of memory."}}}
    as_reference = {"request": honest[1]["request"], "reference": honest[1]["response"]}
    records = [*honest, *other, failed, as_reference]
    status, out = check(records)
    assert status == 2 and "Out of memory." in out and " 0 fraud" in out
    assert "spec: it does not follow the seed." in out
    assert "a: 1 record could not be judged." in out and "  fleet  " in out

    defaults = "--defaults", json.dumps(SAMPLING)
    status, found = check(records, "--json", "--sampler", "v1-cuda", *defaults)
    assert (status, found["spec"]["state"]) == (1, "fraud")
    assert (found["a"]["errors"], found["a"]["unverifiable"]["count"]) == (1, 0)
    assert found["b"]["fleet_nats"] == pytest.approx(NOISE, rel=0.25)
