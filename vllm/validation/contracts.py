# SPDX-License-Identifier: Apache-2.0
"""Each version of the sampling contract, as a value that carries its own rules.

No other module compares a version: it asks a Contract what holds.
"""

from dataclasses import dataclass
from enum import StrEnum

from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_0,
    CONTRACT_1_1,
    MAX_LISTED,
    TAIL,
    DrawRule,
    is_token_id,
)


class Draw(StrEnum):
    """How the executor is expected to have picked its tokens."""

    CONTRACT = "contract"
    VLLM = "vllm"
    """By stock vLLM's seeded noise."""
    ANY = "any"
    """By any exact sampler."""


@dataclass(frozen=True)
class Contract:
    version: str
    has_tail: bool
    """One entry, `tail`, may stand for all the kept tokens that are not listed."""
    is_prefiltered: bool
    """The executor applies the filters before it lists, so the replay does not."""

    @property
    def needs_bounded_support(self) -> bool:
        """With no tail, only `top_k` or `min_p` lets a list hold every kept token."""
        return not self.has_tail

    def is_key(self, key: object) -> bool:
        """Whether a position's `logprobs` may have this key."""
        return is_token_id(key) or (self.has_tail and key == TAIL)

    def replay_rule(self, rule: DrawRule) -> DrawRule:
        """What is left of the request's rule to apply to a reported list."""
        return DrawRule(rule.temperature) if self.is_prefiltered else rule

    def can_list(self, rule: DrawRule) -> bool:
        """Whether our executor's lists are long enough for the rule."""
        fits = rule.top_k is not None and rule.top_k <= MAX_LISTED
        return self.has_tail or rule.greedy or fits


GONKA_CONTRACT = Contract(CONTRACT_1_0, has_tail=False, is_prefiltered=False)
TAIL_CONTRACT = Contract(CONTRACT_1_1, has_tail=True, is_prefiltered=True)

# Oldest first.
CONTRACTS = (GONKA_CONTRACT, TAIL_CONTRACT)


def find_contract(version: object) -> Contract | None:
    return next((c for c in CONTRACTS if c.version == version), None)


def get_contract(version: str) -> Contract:
    if (contract := find_contract(version)) is None:
        raise ValueError("the contract version is unknown")
    return contract


def choose_contract(rule: DrawRule) -> Contract:
    """The executor's choice: the oldest that serves, which most validators know."""
    return next(contract for contract in CONTRACTS if contract.can_list(rule))
