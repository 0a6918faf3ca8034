# SPDX-License-Identifier: Apache-2.0
"""The two policies that need no file. docs/design/results.md has what they catch."""

from vllm_verify.policies.noise import Noise, Spikes, Stretches
from vllm_verify.policies.policy import BasePolicy, NoiseBet, NoisePolicy

DEFAULT = NoisePolicy(
    name="default",
    precision_bits=16,
    noise=Noise(
        nats=0.13,
        spikes=Spikes(share=0.02, factor=2),
        stretches=Stretches(share=0.01, factor=1.5, length=32),
    ),
    bets=(
        NoiseBet(on="draws", factor=4, pull=0.3),
        NoiseBet(on="draws", factor=6),
        NoiseBet(on="tail", factor=12),
        NoiseBet(on="logprobs", factor=10),
    ),
)

# No bet on logprobs: at this noise it would add little, and a cheat can copy them.
PRODUCTION = NoisePolicy(
    name="production",
    precision_bits=8,
    noise=Noise(
        nats=1.08,
        spikes=Spikes(share=0.02, factor=2),
        stretches=Stretches(share=0.02, factor=1.3, length=32),
    ),
    bets=(
        NoiseBet(on="draws", factor=1.65),
        NoiseBet(on="draws", factor=2.5, pull=0.8),
        NoiseBet(on="tail", factor=4),
    ),
)

BUILT_IN = {policy.name: policy for policy in (DEFAULT, PRODUCTION)}


def load_policy(name_or_path: str) -> BasePolicy:
    return BUILT_IN.get(name_or_path) or BasePolicy.load(name_or_path)


def widened(policy: BasePolicy) -> BasePolicy:
    """For an executor that says it is quantised, if `policy` allows for none. That
    could explain production's noise, but no more."""
    if isinstance(policy, NoisePolicy) and policy.noise.rms < PRODUCTION.noise.rms:
        bound = {"false_fraud_bound": policy.false_fraud_bound}
        return PRODUCTION.model_copy(update=bound)
    return policy


def with_noise_model(policy: BasePolicy) -> NoisePolicy:
    """For bare answers. Format 1 states no noise, so the wider policy stands in."""
    if isinstance(policy, NoisePolicy):
        return policy
    return PRODUCTION.model_copy(update={"false_fraud_bound": policy.false_fraud_bound})
