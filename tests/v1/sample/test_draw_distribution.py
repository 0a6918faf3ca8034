# SPDX-License-Identifier: Apache-2.0
"""Users get stock vLLM's distribution: total variation on a real model's logits."""

import itertools

import pytest
import torch

from tests.support.logit_cases import step_inputs
from tests.support.native_weights import logprobs_to_weights
from tests.support.servers import SMALL_MODEL
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    WEIGHT_SCALE,
    DrawRule,
    choose_contract,
)
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import TAIL_ID, UNUSED_ID

transformers = pytest.importorskip("transformers")
stock = pytest.importorskip("vllm.v1.sample.ops.topk_topp_sampler")

TEXT = (
    "My favourite word is lantern. One, two, three, four, five. The capital of France "
    "is Paris.\ndef add(a, b):\n    return a + b\nShe opened the door and saw"
)
GRID = list(
    itertools.product(
        (0.01, 0.6, 1.0, 2.0), (1.0, 0.95, 0.5), (0, 20, 64, 500), (0.0, 0.02)
    )
)


@pytest.fixture(scope="module")
def real_logits():
    """In float32, where no two tokens tie at a filter's edge."""
    ids = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)(TEXT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMALL_MODEL, dtype=torch.float32
    )
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def stock_distribution(logits, temperature, top_p, top_k, min_p):
    scaled = logits / temperature
    floor = scaled.amax(1, keepdim=True) + torch.tensor(min_p).log()
    scaled.masked_fill_(scaled < floor, -torch.inf)
    scaled = stock.apply_top_k_top_p_pytorch(
        scaled,
        torch.full((len(logits),), top_k) if top_k else None,
        torch.full((len(logits),), top_p) if top_p < 1 else None,
        allow_cpu_sync=True,
    )
    return scaled.double().softmax(1)


def contract_distribution(logits, ranking, listing, rule):
    listed = {
        TAIL if token == TAIL_ID else str(token): f"{value}e-6"
        for token, value in listing.tolist()
        if token != UNUSED_ID
    }
    rule = choose_contract(rule).replay_rule(rule)
    weights = logprobs_to_weights(
        listed, rule.temperature, rule.top_p, rule.top_k, rule.min_p
    )
    probs = torch.zeros(len(logits), dtype=torch.float64)
    if tail_weight := weights.pop(TAIL, 0):
        # The tail is the run of next-best tokens whose mass gives its value.
        rest, temperature = ranking[len(listed) - 1 :], float(rule.temperature)
        logprobs = logits.double().log_softmax(0)[rest]
        masses = ((logprobs - float(listed[TAIL])) / temperature).exp()
        count = int((masses.cumsum(0) - 1).abs().argmin()) + 1
        probs[rest[:count]] = tail_weight * masses[:count] / masses[:count].sum()
    for token, weight in weights.items():
        probs[int(token)] = weight
    return probs / WEIGHT_SCALE


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_total_variation_from_stock(real_logits, stride):
    logits = real_logits[::stride].contiguous()
    rankings = logits.argsort(dim=1, descending=True, stable=True)
    worst = 0.0
    for settings in GRID:
        rule = DrawRule.from_floats(*settings)
        _, listing = deterministic_sample(*step_inputs(logits, [rule] * len(logits)))
        for row, expected in enumerate(stock_distribution(logits, *settings)):
            actual = contract_distribution(
                logits[row], rankings[row], listing[row], rule
            )
            distance = float((actual - expected).abs().sum()) / 2
            assert distance < 1e-3, (rule, row)
            worst = max(worst, distance)
    print(f"worst of {len(GRID)} rules on {len(logits)} rows: {worst:.1e}")
