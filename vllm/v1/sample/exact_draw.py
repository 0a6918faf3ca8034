# SPDX-License-Identifier: Apache-2.0
"""The contract's pipeline: native where it is built, else `decimal`."""

from vllm.v1.sample.deterministic_utils import logprobs_to_weights

NATIVE: bool = False

__all__ = ["NATIVE", "logprobs_to_weights"]
