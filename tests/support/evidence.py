# SPDX-License-Identifier: Apache-2.0
"""The course of an answer's evidence, of which a verdict shows only the end."""

import math

import numpy as np
from scipy.special import logsumexp

from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import Scored


def running_evidence(scores: Scored, policy: Policy) -> np.ndarray:
    """The log10 evidence after each position."""
    log_wealth = policy.log_gains(scores).cumsum(axis=1)
    return logsumexp(log_wealth, axis=0, b=1 / len(log_wealth)) / math.log(10)
