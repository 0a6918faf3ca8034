# SPDX-License-Identifier: Apache-2.0
"""The inputs of the conformance vectors for the sampling contract itself."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tests.support.documents import UNLISTED, draw
from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_0,
    CONTRACT_1_1,
    SEED_DOMAIN,
    DrawRule,
    position_seed,
)

Logprobs = dict[str, str]

FLOATS = {
    "float32 widened": -0.699999988079071,
    "a whole number": 2.0,
    "negative zero": -0.0,
    "the last without an exponent": 0.0001,
    "the first small one with an exponent": 9.999e-05,
    "the first large one with an exponent": 1e16,
    "the smallest": 5e-324,
    "masked": float("-inf"),
}
# Just above 2^63, half of all draws are discarded.
BOUNDS = [1, 7, 65536, 2**63, 2**63 + 1, 2**64 - 1]
SEEDS = [(7, "chain-abc"), (0, "!"), (-(2**63), "~" * 256), (2**53 + 1, 'a|0"\\')]
BAD_INFERENCE_IDS = {
    "empty": "",
    "a space": "a b",
    "a final newline": "a\n",
    "0x7F": "a\x7f",
    "not ASCII": "\u0430",
    "257 characters": "~" * 257,
}
WEIGHTS = {
    "zeros_are_passed_over": [0, 0, 5, 0],
    # The first draw is 5 modulo 10.
    "draw_below_the_edge": [6, 4],
    "draw_on_the_edge": [5, 5],
    "empty": [],
    "all_zero": [0, 0],
    "negative": [3, -1],
}
DISTANCES: dict[str, tuple[list[Any], list[Any]]] = {
    "plain_left_to_right_sum": (
        [{"1": -0.1, "2": -0.2, "3": -0.3}],
        [{"1": 0.0, "2": 0.0, "3": 0.0}],
    ),
    "summed_in_string_order": (
        [{"2": -1e16, "10": -1.0, "11": -1.0}],
        [{"2": 0.0, "10": 0.0, "11": 0.0}],
    ),
    "id_the_validator_lacks": ([{"1": -1.0, "2": -2.0}], [{"1": -1.5, "3": -2.0}]),
    "empty_positions_do_not_count": ([{}, None, {"1": -1.0}], [{}, {}, {"1": -2.0}]),
    "validator_position_is_null": ([{"1": -1.0}], [None]),
    "lengths_differ": ([], [{"1": -1.0}]),
    "no_positions": ([], []),
}

_MALFORMED_LOGPROBS = {
    "nan": "nan",
    "plus_infinity": "inf",
    "underscore": "-1_0.5",
    "space": " -1.5",
    "arabic_digits": "-\u0661.\u0665",
    "huge_exponent": "-1e999999",
    "sign_inside": ".-5",
    "empty": "",
    "final_newline": "-1.5\n",
    "plus_sign": "+1",
    "leading_zero": "-01",
    "bare_point": "-1.",
    "bare_exponent": "-1e",
    "long_infinity": "-Infinity",
    "33_characters": "-0." + "1" * 30,
}
_MALFORMED_IDS = {
    "leading_zero": "007",
    "plus": "+7",
    "word": "hello",
    "tail_under_1_0_0": "tail",
    "negative": "-1",
    "11_digits": "1" * 11,
}


def _listing(*logprobs: str) -> Logprobs:
    return {str(token): logprob for token, logprob in enumerate(logprobs, 1)}


_THREE = _listing("-0.5", "-1.25", "-2.5")
_ONE = DrawRule("1.0")
_TOP_20 = DrawRule("1.0", top_k=20)


def positions() -> Iterator[tuple[Any, ...]]:
    """A name, logprobs, a rule and perhaps a seed."""
    # Searched out: an `exp` that is wrong in its last digit draws another token.
    yield (
        "exp_last_digit_moves_a_weight",
        _listing("-0.4760878384113312", "-1.0012296438217163"),
        DrawRule("1.0", top_k=2),
        "a306699599ff6ef8a4c167dc952804501e9608d4cda6fd0c4fbb30b4aa92e65a|0",
    )
    yield (
        "exp_last_digit_moves_min_p_edge",
        _listing("0.0", "-4.76"),
        DrawRule("1.0", min_p="0.008565609398"),
        "af4c3a2245b7ef60b5585bcf174cf467bd844bc815748678035cbd78de68338b|0",
    )
    yield (
        "clamped_logprob_low_temperature",
        _listing("-0.5", "-9999.0"),
        DrawRule("0.1"),
    )
    yield "four_clamped_logprobs", _listing("0.0", *["-9999.0"] * 4), DrawRule("0.7")
    yield "minus_infinity", _listing("-0.5", "-inf"), DrawRule("0.7")
    yield "float32_min", _listing("-0.5", "-3.4028234663852886e+38"), _ONE
    yield "subnormal", _listing("-0.5", "-5e-324"), _ONE
    yield "negative_zero", _listing("-0.5", "-0.0"), _ONE
    yield (
        "top_p_after_top_k_is_not_renormalised",
        _listing("-0.9", "-1.6", "-1.7", "-1.8"),
        DrawRule("1.0", top_p="0.6", top_k=2),
    )
    top_2 = DrawRule("1.0", top_k=2)
    yield "tie_at_top_k_edge", {"9": "-1.0", "10": "-1.0", "2": "-0.5"}, top_2
    yield "top_p_zero", _THREE, DrawRule("1.0", top_p="0")
    yield "min_p_keeps_nothing", _THREE, DrawRule("1.0", min_p="2")

    even = _listing("-1", "-1", "-1", "-1")
    yield "top_p_reached_exactly", even, DrawRule("1", top_p="0.5")
    yield "top_p_is_not_rounded", even, DrawRule("1", top_p="0.5" + "0" * 28 + "1")
    yield "min_p_reached_exactly", even, DrawRule("1", min_p="1")
    yield "residue_to_the_last_id", dict.fromkeys(["9", "10", "11"], "-1"), _ONE
    yield "negative_residue", _listing(*["-1"] * 6), _ONE
    yield "tail_sorts_last", {"tail": "-1", "9999999999": "-1", "0": "-1"}, _ONE
    yield "positive_tail", {**_THREE, "tail": "0.75"}, DrawRule("1.5")
    yield (
        "operands_are_not_rounded",
        _listing("-1000000000.5" + "0" * 18 + "1", "-1000000000.5"),
        _ONE,
    )
    yield "largest_quotient", _listing("9e999", "-9e999"), DrawRule("1e-999")
    yield "tiny_values_keep_their_order", _listing("0", "-9999", "-9998"), top_2
    yield "last_subnormal_is_above_zero", _listing("0", "-inf", "-2302604"), top_2
    yield "underflow_ties_with_zero", _listing("0", "-inf", "-2302605"), top_2
    yield "256_entries", _listing(*["-1"] * 256), DrawRule("1", top_k=3)

    yield "error_257_entries", _listing(*["-1"] * 257), _ONE
    yield "error_no_entries", {}, _ONE
    yield "error_all_masked", _listing("-inf", "-inf"), _ONE
    yield "error_zero_temperature", _THREE, DrawRule("0.0")
    yield "error_negative_temperature", _THREE, DrawRule("-1")
    yield "error_empty_top_p", _THREE, DrawRule("1", top_p="")
    yield "error_malformed_min_p", _THREE, DrawRule("1", min_p=".1")


class Answer(NamedTuple):
    """A sequence, drawn from the base seed "s"."""

    name: str
    rule: DrawRule
    positions: list[tuple[str, Any]]
    contract_version: str = CONTRACT_1_0
    seed_domain: str = SEED_DOMAIN


def _drawn(logprobs: Logprobs, rule: DrawRule, count: int) -> list[tuple[str, Any]]:
    seeds = (position_seed("s", index) for index in range(count))
    return [(draw(logprobs, seed, rule), logprobs) for seed in seeds]


def answers() -> Iterator[Answer]:
    for name, top_k in ("minus_one", -1), ("zero", 0):
        rule = DrawRule("1.0", top_k=top_k, min_p="0.01")
        yield Answer(f"top_k_{name}_is_off", rule, _drawn(_THREE, rule, 24))
    low = [("2", _listing("-0.5", "-30000.0"))]
    yield Answer("very_low_entry_does_not_hide_fraud", _TOP_20, low)
    for name, text in _MALFORMED_LOGPROBS.items():
        yield Answer(
            f"malformed_logprob_{name}", _TOP_20, [("1", _listing("-0.5", text))]
        )
    for name, text in _MALFORMED_IDS.items():
        yield Answer(f"malformed_id_{name}", _TOP_20, [(text, {text: "-0.1"})])

    honest = _drawn(_THREE, _TOP_20, 3)
    gap, cheat = ("1", None), (UNLISTED, _THREE)
    yield Answer("one_honest_position_is_enough", _TOP_20, [honest[0], gap, gap])
    yield Answer("counts_stop_at_fraud", _TOP_20, [honest[0], gap, cheat, gap])
    yield Answer("no_positions", _TOP_20, [])
    yield Answer("gate_unbounded", DrawRule("1.0", top_p="0.9", min_p="0"), honest)
    yield Answer("gate_greedy", DrawRule("0"), honest)
    yield Answer("gate_version", _TOP_20, honest, "1.2.0")
    yield Answer("gate_domain", _TOP_20, honest, seed_domain="other")
    yield Answer("temperature_not_positive", DrawRule("-1", top_k=20), honest)

    with_tail = _drawn({**_THREE, "tail": "-0.5"}, _ONE, 8)
    only_tail, empty_tail = {"1": "-inf", "tail": "0"}, {"1": "0", "tail": "-inf"}
    for name, rule, reported in (
        ("needs_no_filter", _ONE, with_tail),
        ("filters_are_not_replayed", DrawRule("1.0", "0.1", 1, "0.9"), with_tail),
        ("tail_is_optional", _ONE, honest),
        ("listed_token_for_tail", _ONE, [("1", only_tail)]),
        ("unlisted_token_outside_tail", _ONE, [(UNLISTED, empty_tail)]),
        ("unlisted_token_without_tail", _ONE, [cheat]),
        ("tail_is_not_a_token", _ONE, [("tail", only_tail)]),
    ):
        yield Answer(f"v1_1_{name}", rule, reported, CONTRACT_1_1)
