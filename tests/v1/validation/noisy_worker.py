# SPDX-License-Identifier: Apache-2.0
"""A worker extension that breaks a model's logits, for the self-check to find."""

import os

import torch

from vllm.model_executor.layers.logits_processor import LogitsProcessor

_exact = LogitsProcessor._get_logits


def _noisy(*args, **kwargs):
    logits = _exact(*args, **kwargs)
    if len(logits) < int(os.environ["NOISY_FROM_ROWS"]):
        return logits
    return logits + 3 * torch.randn_like(logits)


class NoisyLogits:
    """Importing it does the work."""


LogitsProcessor._get_logits = _noisy
