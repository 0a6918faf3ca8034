# SPDX-License-Identifier: Apache-2.0
"""Seeds that are derived from a request. docs/contract.md specifies them."""

import hashlib

from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed

STOCK_SEED_DOMAIN = "vllm-stock-seed-v1"


def derive_stock_seed(seed: int, inference_id: str) -> int:
    """A `seed` for stock vLLM that is bound to both values.

    It is below 2^53, so it survives tools that hold JSON numbers as binary64.
    """
    text = STOCK_SEED_DOMAIN + derive_chain_bound_seed(seed, inference_id)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 11
