# SPDX-License-Identifier: Apache-2.0
"""Scores, and the bets and files of policy format 1, with no model."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.cheats.models import Job
from tests.support.traffic import SAMPLING_GRID
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.params import pad_ids
from vllm.v1.sample.measurements import Measurements
from vllm.validation.scoring.one_position import listed_ids, score_answer
from vllm_verify.evidence.betting import judge
from vllm_verify.policies.mean_bets import Bet
from vllm_verify.policies.mean_fitting import DEFAULT_POLICY, fit_policy
from vllm_verify.policies.policy import Policy
from vllm_verify.result import PositionScores
from vllm_verify.scores.gaps import draw_gap


def scores_of(length, **columns):
    zeros = dict.fromkeys(PositionScores.model_fields, [0.0] * length)
    return PositionScores(
        **{
            **zeros,
            "text": [],
            "tail_gap": [None] * length,
            "uncertainty": [1.0] * length,
            **columns,
        }
    )


def score_noisy(fields, noise, length=128):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(length, 1000, generator=generator)
    job = Job({"inference_id": "a", "seed": 1, **fields})
    positions = job.draw(
        logits + noise * torch.randn(logits.shape, generator=generator)
    )
    tokens = np.array([int(position.token) for position in positions])
    packed = measure(
        logits, job.rule, tokens, pad_ids(list(map(listed_ids, positions)))
    )
    measured = Measurements.unpack(packed.numpy())
    return score_answer(
        positions, measured, job.rule, job.rule.contract_version, job.base_seed
    )


@pytest.mark.parametrize("fields", SAMPLING_GRID, ids=str)
def test_scores_are_quiet_under_noise_and_loud_for_another_model(fields):
    exact = score_noisy(fields, 0)
    for name in "total_variation", "draw_gap", "support_error":
        assert max(getattr(exact, name)) < 2e-3, name
    assert max(exact.overclaim) < 0.02  # Nats, from the rounding of a small weight.
    assert max(gap or 0 for gap in exact.tail_gap) < 1e-4

    noisy = score_noisy(fields, 0.04)
    assert DEFAULT_POLICY.odds(noisy).mean(axis=1).max() <= 1
    assert judge(noisy, DEFAULT_POLICY).verdict == "honest"
    assert judge(score_noisy(fields, 1.5), DEFAULT_POLICY).verdict == "fraud"


@pytest.mark.parametrize(
    ("index", "number", "expected"),
    [(1, 0.5, 0), (1, 0.1, 0.1), (0, 0.9, 0.7), (2, 0.6, 0.1)],
)
def test_the_draw_gap_is_the_distance_to_the_interval(index, number, expected):
    scaled = np.log([0.2, 0.5, 0.3])
    assert draw_gap(scaled, index, number, 1.0) == pytest.approx(expected)


def test_the_bound_holds_for_the_worst_executor_that_keeps_to_the_mean():
    bet = Bet(score="draw_gap", floor=0, clip=0.1, honest_mean=0.01)
    policy = Policy(name="t", false_fraud_bound=1e-3, bets=[bet])
    rng = np.random.default_rng(0)

    def frauds(rate, answers):
        gaps = (rng.random((answers, 200)) < rate).astype(float).tolist()
        return sum(
            judge(scores_of(200, draw_gap=g), policy).verdict == "fraud" for g in gaps
        )

    assert frauds(0.1, 5000) <= 5
    assert frauds(0.3, 100) >= 99


def test_no_one_position_convicts():
    worst = dict.fromkeys(
        ("total_variation", "draw_gap", "support_error", "tail_gap", "overclaim"), [1e4]
    )
    assert judge(scores_of(1, **worst), DEFAULT_POLICY).verdict == "inconclusive"


def test_quiet_positions_do_not_wash_out_a_bad_stretch():
    bad, quiet = [0.3] * 8, [0.0] * 5000
    first = judge(scores_of(5008, draw_gap=bad + quiet), DEFAULT_POLICY)
    last = judge(scores_of(5008, draw_gap=quiet + bad), DEFAULT_POLICY)
    assert (first.verdict, first.leading_score) == ("fraud", "draw_gap")
    assert last.verdict == "inconclusive"


def test_calibration_follows_the_noise_and_evidence_pools():
    rng = np.random.default_rng(0)

    def answers(mean, count):
        values = rng.exponential(mean, (count, 64)).tolist()
        return [scores_of(64, total_variation=row) for row in values]

    policy = fit_policy(answers(0.005, 40))
    assert {judge(a, policy).verdict for a in answers(0.005, 50)} == {"honest"}
    noisier = [judge(a, policy) for a in answers(0.013, 60)]
    assert "fraud" not in {judgement.verdict for judgement in noisier}
    assert sum(j.log10_evidence for j in noisier) > -math.log10(
        policy.false_fraud_bound
    )
    with pytest.raises(ValueError, match="needs 10 answers"):
        fit_policy(answers(0.005, 9))


def test_a_stored_policy_opens_whole(tmp_path):
    stored = Path(__file__).parent / "fixtures" / "policy" / "format-1.json"
    Policy.load(stored).save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == stored.read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":3', "`format` is 1 or 2"),
        ('"honest_mean":0.07', '"honest_mean":1e-9', "honest_mean must be between"),
        ('"floor"', '"flor"', "flor"),
        ("}]}", "", "Invalid JSON"),
    ],
)
def test_a_bad_policy_names_the_cause(tmp_path, old, new, cause):
    path = tmp_path / "policy.json"
    path.write_text(DEFAULT_POLICY.model_dump_json().replace(old, new))
    with pytest.raises(ValueError, match=f"(?s)policy.json.*{cause}"):
        Policy.load(path)


def test_predictable_text_dilutes_nothing():
    gaps = ([0.0] * 499 + [0.3]) * 4
    sure = [float(gap > 0) for gap in gaps]
    padded = scores_of(2000, draw_gap=gaps, uncertainty=sure)
    assert judge(padded, DEFAULT_POLICY).verdict == "fraud"
    assert judge(scores_of(2000, draw_gap=gaps), DEFAULT_POLICY).verdict == "honest"


def test_a_tail_that_noise_has_emptied_is_only_a_small_gap():
    scaled = np.array([0.0, -1.0, -np.inf])
    assert draw_gap(scaled, 2, 0.995, 1.0) == pytest.approx(0.005)
