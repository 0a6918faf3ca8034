# SPDX-License-Identifier: Apache-2.0
"""Fits a noise model to the errors of honest answers, and makes a policy of it."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.policies.noise import MOST_NATS, Noise, Spikes, Stretches
from vllm_verify.policies.policy import NoiseBet, Policy
from vllm_verify.scores.errors import ErrorRange

MIN_ERRORS = 30
MIN_DRAWS = 500

# The error between SmolLM2-135M and 360M, which stands for any swapped model.
SWAP_NATS = 1.6

LEAST_NATS = 0.002
_NEARLY_NATS = 2
_STRETCH_LENGTH = 32
_SPIKES = [
    Spikes(share=share, factor=factor)
    for share, factor in product((0.01, 0.03, 0.1, 0.2), (2, 3, 5))
]
_STRETCHES = [
    Stretches(share=share, factor=factor, length=_STRETCH_LENGTH)
    for share, factor in product((0.01, 0.03, 0.1), (1.5, 2, 3))
]
_SIZES = np.geomspace(0.25, 1.2, 33)
_MOST_FITTED_POSITIONS = 2**16


def fit_noise(answers: Sequence[np.ndarray]) -> Noise:
    """The likeliest noise for each answer's logprob errors, with NaN where it has none.

    A fleet mixes quiet nodes with noisy ones, and the bound must hold for each. So
    answers with less than half the noise of the noisiest are left out.
    """
    answers = [errors for errors in answers if not np.isnan(errors).all()]
    count = sum(np.count_nonzero(~np.isnan(errors)) for errors in answers)
    if count < MIN_ERRORS:
        raise ValueError(
            f"calibration needs {MIN_ERRORS} positions at which two tokens are "
            f"likely, and has {count}"
        )
    sizes = np.array([np.nanmean(errors) for errors in answers])
    noisy = sizes >= np.quantile(sizes, 0.95) / 2
    errors = np.concatenate(
        [
            np.pad(errors, (0, -len(errors) % _STRETCH_LENGTH), constant_values=np.nan)
            for errors, is_noisy in zip(answers, noisy, strict=True)
            if is_noisy
        ]
    )
    rms = max(math.sqrt(np.nanmean(np.square(errors))), LEAST_NATS)
    sample = ErrorRange(*[errors[:_MOST_FITTED_POSITIONS]] * 2)

    def sized(spikes: Spikes, stretches: Stretches) -> tuple[float, Noise]:
        shape = Noise(nats=min(rms, 5), spikes=spikes, stretches=stretches)
        totals = shape.log_chances(sample, _SIZES).sum(axis=1)
        # Rounded logits give many errors of 0, which must not shrink the rest.
        size = max(_SIZES[totals.argmax()], shape.nats / shape.rms)
        return totals.max(), shape.scaled(size)

    def likeliest(spikes: list[Spikes], stretches: list[Stretches]) -> Noise:
        fits = (sized(*shape) for shape in product(spikes, stretches))
        return max(fits, key=lambda fit: fit[0])[1]

    return likeliest([likeliest(_SPIKES, _STRETCHES[:1]).spikes], _STRETCHES)


def noise_range_of_draws(answers: Sequence[ErrorRange]) -> tuple[Noise, Noise]:
    """For answers with no logprobs, whose tokens only bound their errors: the least and
    the most noise that fit nearly as well as any.

    They say too little about the shape, so it is the built-in one.
    """
    errors = ErrorRange(*np.concatenate([answer[:2] for answer in answers], axis=1))
    count = np.count_nonzero(~np.isnan(errors.least))
    if count < MIN_DRAWS:
        raise ValueError(
            f"calibration with no logprobs needs {MIN_DRAWS} tokens that are greedy or "
            f"have the draw `vllm`, and has {count}"
        )
    sample = ErrorRange(*(ends[:_MOST_FITTED_POSITIONS] for ends in errors[:2]))
    sizes = np.geomspace(LEAST_NATS, 5, 97) / DEFAULT.noise.nats
    totals = [DEFAULT.noise.log_chances(sample, size).sum() for size in sizes[:, None]]
    near = sizes[totals >= np.max(totals) - _NEARLY_NATS]
    return DEFAULT.noise.scaled(near.min()), DEFAULT.noise.scaled(near.max())


def policy_for(
    noise: Noise,
    name: str = "calibrated",
    margin: float = 1.5,
    false_fraud_bound: float = 1e-6,
    precision_bits: int = 8,
) -> Policy:
    """Grant `margin` times this noise. Bet on a close copy, on a swapped model, on
    one step between them, and on another seed."""
    if not margin >= 1:
        raise ValueError("the margin must be at least 1")
    if noise.nats * margin > MOST_NATS:
        raise ValueError(f"the noise times the margin is over {MOST_NATS} nats")
    granted = noise.scaled(margin)
    close = 1.4
    far = max(math.hypot(SWAP_NATS, noise.rms) / granted.rms, 1.25 * close)
    between = math.sqrt(close * far)
    bets = (
        *(NoiseBet(on="draws", factor=round(f, 2)) for f in (close, between, far)),
        NoiseBet(on="draws", factor=round(1.5 * far, 2), pull=0.8),
        NoiseBet(on="tail", factor=round(2 * far, 2)),
        NoiseBet(on="logprobs", factor=close),
    )
    return Policy(
        name=name,
        false_fraud_bound=false_fraud_bound,
        precision_bits=precision_bits,
        noise=granted,
        bets=bets,
    )
