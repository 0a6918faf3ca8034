# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores, with no model."""

import numpy as np
import pytest
import torch

from tests.support.cheats.models import Job
from tests.support.traffic import SAMPLING_GRID
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.sample.deterministic_utils import choose_contract
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import lay_out_draws
from vllm.validation.scoring.scores import score_draws
from vllm_verify.evidence.betting import judge
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.scores.gaps import Split


def score_noisy(fields, noise, length=128):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(length, 1000, generator=generator)
    job = Job({"inference_id": "a", "seed": 1, **fields})
    positions = job.draw(
        logits + noise * torch.randn(logits.shape, generator=generator)
    )
    contract = choose_contract(job.rule)
    draws = lay_out_draws(positions, job.rule, contract, job.base_seed)
    packed = measure(logits, job.rule, draws.tokens, draws.ids)
    measured = Measurements.unpack(packed.numpy())
    return score_draws(draws, measured, job.rule, contract).report([])


def draw_gap(scaled, index, number):
    with np.errstate(all="ignore"):
        return Split.around(scaled, index).gap(number, 1.0)


@pytest.mark.parametrize("fields", SAMPLING_GRID, ids=str)
def test_scores_are_quiet_under_noise_and_loud_for_another_model(fields):
    exact = score_noisy(fields, 0)
    for name in "total_variation", "draw_gap", "support_error":
        assert max(getattr(exact, name)) < 2e-3, name
    assert max(exact.overclaim) < 0.02  # Nats, from the rounding of a small weight.
    assert max(gap or 0 for gap in exact.tail_gap) < 1e-4

    noisy = score_noisy(fields, 0.04)
    assert DEFAULT.log_gains(noisy).sum(axis=1).max() <= 0
    assert judge(noisy, DEFAULT).verdict == "honest"
    assert judge(score_noisy(fields, 1.5), DEFAULT).verdict == "fraud"


@pytest.mark.parametrize(
    ("index", "number", "expected"),
    [(1, 0.5, 0), (1, 0.1, 0.1), (0, 0.9, 0.7), (2, 0.6, 0.1)],
)
def test_the_draw_gap_is_the_distance_to_the_interval(index, number, expected):
    scaled = np.log([0.2, 0.5, 0.3])
    assert draw_gap(scaled, index, number) == pytest.approx(expected)


def test_a_tail_that_noise_has_emptied_is_only_a_small_gap():
    scaled = np.array([0.0, -1.0, -np.inf])
    assert draw_gap(scaled, 2, 0.995) == pytest.approx(0.005)
