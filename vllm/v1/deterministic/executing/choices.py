# SPDX-License-Identifier: Apache-2.0
"""With `n` above 1, each choice draws from a stream of numbers of its own."""

import copy

from vllm.sampling_params import SamplingParams
from vllm.validation.seeds import choice_domain


def params_of_choice(params: SamplingParams, index: int) -> SamplingParams:
    """Upstream adds the index to the seed, so seed 7's second choice is 8's first."""
    assert params._artifact_header is not None
    own = copy.copy(params)
    own.n, own._choice = 1, index
    own._artifact_header = params._artifact_header | {
        "seed_domain": choice_domain(index)
    }
    return own
