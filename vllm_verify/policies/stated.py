# SPDX-License-Identifier: Apache-2.0
"""A policy that a record or a bundle states. Anyone may have written that file."""

from typing import Any

from vllm_verify.policies.built_in import BUILT_IN, DEFAULT
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.policy import Policy


def within_built_in(policy: Policy) -> Policy:
    """One that convicts no sooner than a built-in policy could."""
    if policy.noise.nats < DEFAULT.noise.nats:
        return DEFAULT
    bound = min(policy.false_fraud_bound, DEFAULT.false_fraud_bound)
    return policy.model_copy(update={"false_fraud_bound": bound})


def needs_trust(choice: Any) -> bool:
    return bool(choice) and within_built_in(policy := read_choice(choice)) != policy


def describe(policy: Policy, is_trusted: bool) -> str:
    grant = (
        f"It allows for weights of {policy.precision_bits} bits or more, and calls no "
        f"error under {policy.noise.rms:.2f} nats fraud"
    )
    if policy in BUILT_IN.values():
        return f"The policy is `{policy.name}`, which is built in. {grant}."
    said = (
        f"The policy `{policy.name}` is not a built-in one. {grant}, with a bound of "
        f"1 in {1 / policy.false_fraud_bound:,.0f}."
    )
    if not needs_trust(policy):
        return said
    if is_trusted:
        return f"{said} That is stricter than any built-in policy."
    return (
        f"{said} That is stricter than any built-in policy, so the built-in limit is "
        "used. --trust-policy takes it as it is."
    )
