# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: E501 (the table has one vector on each line)
"""Vectors for a request that was spelled oddly, rewritten on its way, or pinned."""

from tests.support.documents import UNLISTED, Json, edited, honest_body, signed
from tools.conformance.bodies import (
    ARTIFACT,
    GREEDY,
    LARGE_SEED,
    PIN,
    PLAIN,
    POSITION,
    REFUSED,
    STREAM,
    Table,
)
from vllm.validation.wire.commitment import commit

_NARROWED = honest_body(temperature=0.699999988079071, top_k=20)


def _sent(body: Json = PLAIN, /, **fields: object) -> Json:
    return {**body, "request": body["request"] | fields}


def _committed(seed: int = 7, max_tokens: int | None = None, **parts: float) -> Json:
    """PLAIN, from an executor which says that it got this request."""
    received = commit(seed, max_tokens, {"temperature": 0.7, "top_k": 20} | parts)
    return edited(PLAIN, {f"{ARTIFACT}.setup": received})


_COMMITTED = _committed()

# fmt: off
TABLE: Table = {
    "honest": {
        "commitment": (_COMMITTED, ""),
        "pin_in_the_request": (_sent(_COMMITTED, **PIN), ""),
        "pin_in_both_places": (_sent(**PIN) | PIN, ""),
        "number_without_leading_zero": (_sent(temperature=".7"), ""),
        "number_with_sign_and_spaces": (_sent(temperature="\u00a0+7.E-1\n"), ""),
        "seed_with_leading_zeros": (_sent(seed="0" * 30 + "7"), ""),
        "seed_with_zeros_before_its_sign": (_sent(honest_body(seed=-7), seed="0-7"), ""),
        "large_seed_with_a_zero_fraction": (_sent(LARGE_SEED, seed="9_007_199_254_740_993.0"), ""),
        "true_is_one": (_sent(honest_body(seed=1), seed=True, n=True, min_p=False), ""),
    },
    "request_differs": {
        "narrowed_to_binary32": (_sent(_NARROWED, temperature=0.7), "`temperature`"),
        "rewritten_temperature": (_sent(_COMMITTED, temperature=0.9), "`temperature`"),
        "stripped_penalty": (_sent(_COMMITTED, presence_penalty=0.5), "`presence_penalty`"),
        "rewritten_seed": (_sent(_COMMITTED, seed=8), "`seed`"),
        "raised_limit": (_sent(_committed(max_tokens=9), max_tokens=2), "`max_tokens`"),
        "stripped_limit": (_sent(_COMMITTED, max_tokens=2), "`max_tokens`"),
        "rewrite_before_another_model": (_sent(_COMMITTED, top_k=21, model="n"), "`top_k`"),
    },
    "replay_mismatch": {
        "rewritten_seed_is_replayed": (edited(_sent(_COMMITTED, seed=8), {f"{POSITION}.token": UNLISTED}), "position 1"),
        "rounded_seed_is_replayed": (edited(_sent(LARGE_SEED, seed=2.0**53), {f"{POSITION}.token": UNLISTED}), "position 1"),
    },
    "parameter_mismatch": {
        "got_a_temperature_and_used_another": (_sent(_committed(temperature=0.9), temperature=0.9), "`temperature`"),
        "got_a_seed_and_used_another": (_sent(_committed(seed=8), seed=8), "`seed`"),
        "commitment_to_a_seed_that_is_none": (edited(_COMMITTED, {f"{ARTIFACT}.seed": "07", f"{ARTIFACT}.setup": {"request.seed": "07"}}), "`seed`"),
        "commitment_does_not_excuse_another_id": (_sent(_COMMITTED, inference_id="id-2"), "`inference_id`"),
        "rewritten_temperature_under_a_pin": (_sent(_COMMITTED, temperature=0.9) | PIN, "`temperature`"),
        "narrowed_under_a_pin": (_sent(_NARROWED, temperature=0.7, **PIN), "`temperature`"),
        "rounded_seed_under_a_pin": (_sent(LARGE_SEED, seed=2.0**53) | PIN, "`seed`"),
    },
    "finish_mismatch": {
        "got_a_limit_and_passed_it": (_sent(_committed(max_tokens=2), max_tokens=2), "`max_tokens` is 2"),
        "stripped_limit_under_a_pin": (_sent(_COMMITTED, max_tokens=2) | PIN, "`max_tokens` is 2"),
    },
    "seed_rounded": {
        "seed_rounded_out_of_range": (edited(honest_body(seed=2**63 - 1), {f"{ARTIFACT}.seed": str(2**63)}), "rounding"),
    },
    "model_differs": {
        "other_model_under_a_pin": (_sent(model="n") | PIN, "another model"),
    },
    "bad_signature": {
        "bad_signature_under_a_pin": (edited(signed(PLAIN), {f"{POSITION}.token": UNLISTED}) | PIN, "signature"),
    },
    "incomplete_stream": {
        "cut_stream_under_a_pin": ({**STREAM, "response": STREAM["response"][:2]} | PIN, "ends without"),
    },
    "greedy_needs_distance": {
        "greedy_under_a_pin": (GREEDY | PIN, "Stage 2"),
    },
    REFUSED: {
        "two_pins": (_sent(profile="cd" * 32) | PIN, "not the one"),
        "pin_in_upper_case": (_sent(profile="AB" * 32), "hexadecimal"),
        "pin_with_a_newline": (PLAIN | {"profile": "ab" * 32 + "\n"}, "hexadecimal"),
        "empty_pin": (PLAIN | {"profile": ""}, "hexadecimal"),
        "number_in_other_digits": (_sent(seed="\u0667"), "`seed`"),
        "number_in_hex": (_sent(temperature="0x1p-1"), "`temperature`"),
    },
}
# fmt: on
