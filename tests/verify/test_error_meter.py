# SPDX-License-Identifier: Apache-2.0
"""The interval's bounds, by simulation, where the errors break its assumptions."""

import time

import numpy as np
import pytest

from vllm_verify.evidence import error_sizes
from vllm_verify.evidence.error_meter import ErrorMeter
from vllm_verify.evidence.lines import MARGIN

POSITIONS = 64


def gaussian(rng, shape):
    return rng.normal(size=shape)


def heavy_tailed(rng, shape):
    return rng.standard_t(4, shape) / 2**0.5


def correlated(rng, shape):
    """Each answer has a size of its own, and each error is much like the last."""
    errors = rng.normal(size=shape)
    for row in range(1, len(errors)):
        errors[row] = 0.8 * errors[row - 1] + 0.6 * errors[row]
    return errors * rng.lognormal(-0.09, 0.3)


LAWS = gaussian, heavy_tailed, correlated


def answer(rng, law, nats, source="greedy"):
    gaps = rng.exponential((1, 2, 1, 0.7, 0.5), (POSITIONS, 5))
    scores, errors = -gaps.cumsum(1), nats / 2**0.5 * law(rng, gaps.shape)
    if source == "logprobs":
        found = error_sizes.of_reported(abs(errors[:, 0] - errors[:, 1]))
    else:
        is_token = np.eye(5, dtype=bool)[(scores + errors).argmax(1)]
        found = error_sizes.of_choices(scores, is_token)
    return error_sizes.packed(found)


def readings(seed, law, sizes, source="greedy"):
    rng, meter = np.random.default_rng(seed), ErrorMeter()
    for nats in sizes:
        meter.add(answer(rng, law, nats, source), POSITIONS, time.time())
        yield meter


@pytest.mark.parametrize("source", ["greedy", "logprobs"])
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(
    ("runs", "answers"), [(10, 30), pytest.param(300, 60, marks=pytest.mark.slow)]
)
def test_the_interval_holds_the_truth_at_every_reading(law, source, runs, answers):
    # Logprobs show an answer's own size exactly, and here that varies more than the
    # bound assumes. The interval then misses, but by less than the lines' margin.
    slack = MARGIN if (law, source) == (correlated, "logprobs") else 1
    misses = 0
    for seed in range(runs):
        nats = (0.1, 0.25, 0.45, 1.0)[seed % 4]
        meters = readings(seed, law, [nats] * answers, source)
        intervals = [((last := meter).low, meter.high) for meter in meters]
        misses += any(not low / slack < nats < high * slack for low, high in intervals)
        assert intervals[-1][1] < 5 * nats
        assert last.estimate.estimate == pytest.approx(nats, rel=0.5, abs=0.05)
    # At 2 in 1,000, three or more of 300 would come in one run of 40.
    assert misses <= runs // 150


@pytest.mark.parametrize("law", LAWS)
def test_it_follows_a_change_either_way(law):
    sizes = [0.1] * 100 + [1.0] * 8 + [0.1] * 80
    found = [(meter.low, meter.high) for meter in readings(0, law, sizes)]
    assert found[99][1] < 0.3 < 0.45 < found[101][1]
    assert found[107][0] >= 0.25 and found[-1][0] < 0.1 < found[-1][1] < 0.3


def test_a_repeat_proves_nothing_but_takes_back_what_was_earned():
    *_, meter = readings(0, gaussian, [0.05] * 8)
    rng, fresh = np.random.default_rng(1), ErrorMeter()
    for _ in range(8):
        fresh.add_repeat(answer(rng, gaussian, 0.05))
    assert meter.high < 0.45 and fresh.estimate is None
    for _ in range(3):
        meter.add_repeat(answer(rng, gaussian, 1.5))
    assert meter.high > 0.45 and meter.low < 0.05
