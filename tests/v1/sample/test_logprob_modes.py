# SPDX-License-Identifier: Apache-2.0
"""`logprobs_mode` for each request."""

import math

import pytest

from tests.support.answers import ask
from tests.support.logprob_modes import check_mixed_modes, top_logprobs


def test_modes_mix_in_one_batch(tiny_server):
    check_mixed_modes(tiny_server)


def test_raw_on_a_server_that_reports_processed(parser_server):
    request = ask(logprobs=True, top_logprobs=5, top_k=3, max_tokens=1)
    modes = None, "processed_logprobs", "raw_logprobs"
    responses = parser_server.chat_all([{**request, "logprobs_mode": m} for m in modes])
    own, processed, raw = (top_logprobs(response)[0] for response in responses)
    assert own == pytest.approx(processed, abs=1e-3)
    assert sum(map(math.exp, processed.values())) == pytest.approx(1, abs=1e-3)
    assert min(raw.values()) > -9999 == min(processed.values())
