# SPDX-License-Identifier: Apache-2.0
"""Seeds that are derived from a request. docs/reference/contract.md specifies them."""

import hashlib
import re

from vllm.v1.sample.deterministic_utils import SEED_DOMAIN, derive_chain_bound_seed

STOCK_SEED_DOMAIN = "vllm-stock-seed-v1"
_CHOICE_DOMAIN = "vllm-choice-seed-v1/"


def derive_stock_seed(seed: int, inference_id: str) -> int:
    """A `seed` for stock vLLM that is bound to both values.

    It is below 2^53, so it survives tools that hold JSON numbers as binary64.
    """
    text = STOCK_SEED_DOMAIN + derive_chain_bound_seed(seed, inference_id)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 11


def derive_choice_seed(base_seed: str, index: int) -> str:
    """The base seed of one of a request's `n` choices. The first is unchanged."""
    if index == 0:
        return base_seed
    return hashlib.sha256(f"{choice_domain(index)}\n{base_seed}".encode()).hexdigest()


def choice_domain(index: int) -> str:
    """An artifact's `seed_domain`. A validator that knows no other than the first
    says `unknown_contract`, and not fraud."""
    return f"{_CHOICE_DOMAIN}{index}" if index else SEED_DOMAIN


def choice_of(domain: object) -> int | None:
    """The index that `choice_domain` was given, or None for any other value."""
    if domain == SEED_DOMAIN:
        return 0
    pattern = _CHOICE_DOMAIN + "([1-9][0-9]{0,3})"
    found = re.fullmatch(pattern, domain) if isinstance(domain, str) else None
    return int(found[1]) if found else None
