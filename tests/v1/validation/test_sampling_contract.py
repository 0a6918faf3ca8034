# SPDX-License-Identifier: Apache-2.0
"""The contract's public functions, against values that they did not compute."""

import hashlib
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from vllm.entrypoints.openai.validation_sampling import (
    mae_distance,
    verify_position,
    verify_sequence,
)
from vllm.v1.sample.deterministic_utils import (
    WEIGHT_SCALE,
    DrawRule,
    Sha256CounterRNG,
    choose_contract,
    derive_chain_bound_seed,
    iter_u64,
    logprobs_to_weights,
    sample_categorical_weights,
    uint64_below,
)
from vllm_verify.verdicts import Verdict

listings = st.dictionaries(
    st.integers(0, 200_000).map(str), st.floats(-30, 0), min_size=1, max_size=20
)


def scripted(*draws):
    return SimpleNamespace(next_u64=iter(draws).__next__)


def test_generator():
    second = hashlib.sha256(b"reference_seed_v1" + b"\0\0\0\0\0\0\0\1").hexdigest()
    assert iter_u64("reference_seed_v1", 2) == [
        4286832458236889005,
        int(second[:16], 16),
    ]


def test_tail_draw_has_53_bits():
    rng = Sha256CounterRNG.from_seed_string("reference_seed_v1")
    assert rng.next_unit() * 2**53 == 4286832458236889005 // 2048


def test_uint64_below_discards_the_uneven_remainder():
    limit = 2**64 - 6  # 2^64 ends in 6
    assert uint64_below(scripted(limit - 1), 10) == 9
    assert uint64_below(scripted(limit, 2**64 - 1, 13), 10) == 3


def test_each_index_gets_as_many_draws_as_its_weight():
    drawn = [sample_categorical_weights([0, 2, 0, 3], scripted(n)) for n in range(5)]
    assert drawn == [1, 1, 3, 3, 3]


def test_base_seed():
    text = "gonka-deterministic-sampling-v1\nuser_seed_len=2\n-1\ninference_id_len=1\nx"
    assert derive_chain_bound_seed(-1, "x") == hashlib.sha256(text.encode()).hexdigest()
    assert derive_chain_bound_seed(7, "chain-abc").startswith("910b688d")


@pytest.mark.parametrize("seed", [True, 1.0, "1", None, 2**63, -(2**63) - 1])
def test_seed_must_be_a_64_bit_integer(seed):
    with pytest.raises(ValueError, match="64-bit"):
        derive_chain_bound_seed(seed, "x")


@seeded(60)
@given(listings, st.floats(0.05, 2))
def test_weights_are_the_softmax(logprobs, temperature):
    weights = logprobs_to_weights(logprobs, repr(temperature))
    highest = max(logprobs.values())
    exps = {t: math.exp((x - highest) / temperature) for t, x in logprobs.items()}
    assert list(weights) == sorted(logprobs)
    assert sum(weights.values()) == WEIGHT_SCALE
    for token, weight in weights.items():
        exact = WEIGHT_SCALE * exps[token] / sum(exps.values())
        assert abs(weight - exact) <= 0.51 * len(weights)


@seeded(60)
@given(listings, st.integers(1, 20), st.floats(0, 1), st.floats(0, 1))
def test_neither_map_order_nor_floats_matter(logprobs, top_k, top_p, min_p):
    rule = "0.7", repr(top_p), top_k, repr(min_p)
    as_text = {token: repr(value) for token, value in reversed(logprobs.items())}
    weights = logprobs_to_weights(logprobs, *rule)
    assert weights == logprobs_to_weights(as_text, *rule)
    assert len(weights) <= top_k


@seeded(60)
@given(listings, st.integers(0, 1000))
def test_exactly_one_token_is_honest(logprobs, position):
    verdicts = [
        verify_position(logprobs, f"s|{position}", "1.0", None, 20, None, token).verdict
        for token in [*logprobs, "200001"]
    ]
    assert verdicts.count(Verdict.HONEST) == 1
    assert verdicts.count(Verdict.FRAUD) == len(logprobs)


@pytest.mark.parametrize(
    "logprobs", [None, {}, {"1": None}, {"1": True}, {1: "0"}, {"1": math.nan}, ["1"]]
)
def test_what_cannot_be_replayed_is_inconclusive(logprobs):
    tokens = [SimpleNamespace(token="2", logprobs=logprobs)]
    result = verify_sequence(tokens, "s", "1.0", None, 20, None)
    assert (result.verdict, result.n_inconclusive) == ("inconclusive", 1)
    assert result.reason.startswith("position 0: ")


@pytest.mark.parametrize(
    "temperature, top_k, version",
    [(0, 0, "1.0.0"), (1, 64, "1.0.0"), (1, 65, "1.1.0"), (1, -1, "1.1.0")],
)
def test_version_that_the_executor_uses(temperature, top_k, version):
    rule = DrawRule.from_floats(temperature, top_k=top_k)
    assert choose_contract(rule).version == version


def test_mae_is_a_mean_of_means():
    executor = [{"1": -1.0, "2": -2.0}, {}, {"3": -1.0}]
    validator = [{"1": -1.5}, {"9": 0.0}, {"3": -1.25}]
    assert mae_distance(executor, validator) == ((0.5 + 10) / 2 + 0.25) / 2
