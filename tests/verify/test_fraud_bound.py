# SPDX-License-Identifier: Apache-2.0
"""A policy's bound, by simulation, where the errors do not follow its law."""

import numpy as np
import pytest

from tests.verify.test_error_meter import LAWS
from vllm_verify.evidence.bare import BareScores
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.margins import Margins


def ledger_after(seed, law, nats, policy, answers):
    """Of greedy answers, whose evidence rests on the errors alone."""
    rng, ledger = np.random.default_rng(seed), Ledger()
    for _ in range(answers):
        scores = -rng.exponential((1, 2, 1, 0.7, 0.5), (128, 5)).cumsum(1) - 1
        tokens = (scores + nats / 2**0.5 * law(rng, scores.shape)).argmax(1)
        ids = np.broadcast_to(np.arange(5), scores.shape)
        lists = Lists.of_raw(ids, scores, scores[np.arange(128), tokens])
        errors = Margins(lists, tokens, None).token_errors()
        ledger.add_evidence(BareScores.of(errors, 0, policy).log10_evidence)
    return ledger


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("policy", "nats"), [(DEFAULT, 0.08), (PRODUCTION, 0.97)])
@pytest.mark.parametrize("runs", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_recorded_noise_of_any_law_is_never_convicted(law, policy, nats, runs):
    ledgers = [ledger_after(seed, law, nats, policy, 40) for seed in range(runs)]
    assert not any(ledger.evidence_convicts for ledger in ledgers)
    assert ledger_after(0, law, 8 * nats, policy, 40).evidence_convicts
