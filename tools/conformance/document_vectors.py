# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: E501 (the table has one vector on each line)
"""Whole bodies for the conformance vectors, each with its intended outcome."""

import base64
import json
from typing import NamedTuple

from tests.support.documents import (
    LISTED,
    UNLISTED,
    Json,
    edited,
    honest_body,
    sign,
    signed,
    streamed,
)
from tools.conformance import (
    delivery_vectors,
    request_vectors,
    route_vectors,
    stored_vectors,
)
from tools.conformance.bodies import (
    ARTIFACT,
    CHOICE,
    GREEDY,
    LARGE_SEED,
    MESSAGE,
    PIN,
    PLAIN,
    POSITION,
    REFUSED,
    SAMPLING,
    STREAM,
    SWAPPED,
    USAGE,
    WITH_CALLS,
    WITH_TAIL,
    Table,
)

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


class Document(NamedTuple):
    name: str
    body: Json | bytes
    outcome: str
    """`honest`, a reason code, or REFUSED."""
    cause: str
    """Words of the detail or the error, which show that the right check spoke."""


def _plain(path: str, value: object) -> Json:
    return edited(PLAIN, {path: value})


def _stream(path: str, value: object) -> Json:
    return edited(STREAM, {f"response.{path}": value})


def _chunks(*order: int) -> Json:
    return {**STREAM, "response": [STREAM["response"][index] for index in order]}


def _rewritten(old: bytes, new: bytes) -> bytes:
    return json.dumps(PLAIN).encode().replace(old, new, 1)


def _signed_as(signature: bytes | str, key: bytes | str | None = None) -> Json:
    fields = {"signature": signature, "public_key": key or _KEY}
    return PLAIN | {n: v if isinstance(v, str) else v.hex() for n, v in fields.items()}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_SIGNATURE, _KEY = sign(PLAIN)
_R, _S = _SIGNATURE[:32], int.from_bytes(_SIGNATURE[32:])
_TOO_MANY = {str(token): "-1" for token in range(257)}

# fmt: off
_TABLE: Table = {
    "honest": {
        "plain": (PLAIN, ""),
        "tail": (WITH_TAIL, ""),
        "stream": (STREAM, ""),
        "stream_with_empty_pieces": (streamed(PLAIN, 5), ""),
        "tool_calls": (WITH_CALLS, ""),
        "seed_above_2_53": (LARGE_SEED, ""),
        "seed_minus_one": (honest_body(seed=-1), ""),
        "null_seed_is_zero": (edited(honest_body(seed=0), {"request.seed": None}), ""),
        "field_of_the_callers_own": (_plain("executor", "node-a"), ""),
        "server_default": (_plain("request.top_k", ...), ""),
        "model_by_the_callers_name": (edited(PLAIN, {"request.model": "n", "model": "m"}), ""),
        "number_as_string": (_plain("request.temperature", "0.70"), ""),
        "top_k_minus_one": (edited(WITH_TAIL, {"request.top_k": -1}), ""),
        "clamped_temperature": (edited(honest_body(temperature=0.01, top_k=5), {"request.temperature": 1e-6}), ""),
        "newer_limit_wins": (edited(PLAIN, {"request.max_tokens": 1, "request.max_completion_tokens": 3}), ""),
        "re_encoded_count": (_rewritten(b'"completion_tokens": 3', b'"completion_tokens": 0.3E+1'), ""),
        "last_repeated_name_counts": (_rewritten(b'"7": ', b'"7": null, "\\u0037": '), ""),
        "byte_order_mark": (_rewritten(b"{", b"\xef\xbb\xbf\r\n{"), ""),
        "lone_surrogate": (_rewritten(b"Hi", b"\\udc00\\ud800"), ""),
        "non_finite_elsewhere": (_rewritten(b'"usage"', b'"metrics": [NaN, -Infinity, 1e999], "usage"'), ""),
        "nested_to_the_limit": (_rewritten(b"{", b'{"x":' + b"[" * 127 + b"]" * 127 + b","), ""),
        "signature_hex": (_signed_as(_SIGNATURE), ""),
        "signature_0x_upper_case": (_signed_as("0x" + _SIGNATURE.hex().upper(), "0x" + _KEY.hex()), ""),
        "signature_base64": (_signed_as(_base64(_SIGNATURE), _base64(_KEY)), ""),
        "signature_recovery_byte_last": (_signed_as(_base64(_SIGNATURE + b"\x01")), ""),
        "signature_recovery_byte_first": (_signed_as(b"\x1f" + _SIGNATURE), ""),
        "signature_other_s": (_signed_as(_R + (_CURVE_ORDER - _S).to_bytes(32)), ""),
        "signature_survives_streaming": (streamed(signed(PLAIN)), ""),
    },
    "replay_mismatch": {
        "swapped_token": (SWAPPED, "position 1"),
        "swapped_token_signed": (signed(SWAPPED), "position 1"),
        "swapped_token_streamed": (streamed(SWAPPED), "position 1"),
        "wrong_bill_hides_nothing": (edited(SWAPPED, {f"{USAGE}.total_tokens": 9}), "position 1"),
        "error_beside_an_answer_hides_nothing": (edited(SWAPPED, {"response.error": "x"}), "position 1"),
        "malformed_position_hides_nothing": (edited(SWAPPED, {f"{ARTIFACT}.positions.0.logprobs": None}), "position 1"),
        "listed_token_for_tail": (edited(WITH_TAIL, {f"{POSITION}.logprobs.tail": "30", f"{POSITION}.token": "7"}), "gives tail"),
    },
    "parameter_mismatch": {
        "other_inference_id": (_plain("request.inference_id", "id-2"), "`inference_id`"),
        "other_seed": (_plain("request.seed", 8), "`seed`"),
        "other_temperature": (_plain(f"{SAMPLING}.temperature", "0.8"), "`temperature`"),
        "claims_greedy": (_plain(f"{SAMPLING}.temperature", "0"), "`temperature`"),
        "top_k_left_out": (_plain(f"{SAMPLING}.top_k", None), "`top_k`"),
        "penalty_left_out": (_plain("request.presence_penalty", 0.5), "`presence_penalty`"),
    },
    "usage_mismatch": {
        "inflated_completion_signed": (signed(_plain(f"{USAGE}.completion_tokens", 4)), "claims 4"),
        "inflated_total_pinned": (_plain(f"{USAGE}.total_tokens", 9) | PIN, "total_tokens"),
    },
    "bill_differs": {
        "inflated_completion": (_plain(f"{USAGE}.completion_tokens", 4), "claims 4"),
        "inflated_total": (_plain(f"{USAGE}.total_tokens", 9), "total_tokens"),
    },
    "error_response": {
        "saved_error": (_plain("response", {"error": {"message": "Too long.", "code": 400}}), "Too long."),
        "saved_error_as_text": (_plain("response", '{"error": "Unauthorized"}') | PIN, "Unauthorized"),
        "saved_error_of_older_vllm": (_plain("response", {"object": "error", "message": "Too long."}), "Too long."),
    },
    "finish_mismatch": {
        "past_max_tokens": (_plain("request.max_tokens", 2), "`max_tokens` is 2"),
    },
    "malformed_response": {
        "null_response": (_plain("response", None), "not an object"),
        "no_choice": (_plain("response.choices", []), "no choice"),
        "two_choices": (_plain("response.choices", [{}, {}]), "one object"),
        "no_finish_reason": (_plain(f"{CHOICE}.finish_reason", None), "finish_reason"),
        "content_as_list": (_plain(f"{MESSAGE}.content", ["Hi"]), "`content`"),
        "refusal": (_plain(f"{MESSAGE}.refusal", "No"), "cannot produce"),
        "two_reasonings": (edited(WITH_CALLS, {f"{MESSAGE}.reasoning_content": "x"}), "differ"),
        "no_usage": (_plain(USAGE, ...), "`usage`"),
        "count_as_bool": (_plain(f"{USAGE}.prompt_tokens", True), "not a count"),
        "usage_twice_by_case": (_plain("response.Usage", {"completion_tokens": 99}), "another case"),
        "count_twice_by_folding": (_plain(f"{USAGE}.total_to\u212aen\u017f", 99), "another case"),
        "streamed_call_without_index": (_stream("0.choices.0.delta.tool_calls", [{}]), "`index`"),
    },
    "missing_evidence": {
        "no_artifact": (_plain(ARTIFACT, ...), "no artifact"),
        "no_positions": (_plain(f"{ARTIFACT}.positions", []), "no positions"),
    },
    "malformed_evidence": {
        "artifact_as_string": (_plain(ARTIFACT, "x"), "not an object"),
        "seed_as_number": (_plain(f"{ARTIFACT}.seed", 7), "`seed`"),
        "no_temperature": (_plain(f"{SAMPLING}.temperature", ...), "temperature"),
        "top_p_out_of_range": (_plain(f"{SAMPLING}.top_p", "0"), "top_p"),
        "setup_with_number": (_plain(f"{ARTIFACT}.setup.max_tokens", 9), "`setup`"),
        "positions_as_object": (_plain(f"{ARTIFACT}.positions", {}), "not a list"),
        "token_as_number": (_plain(f"{POSITION}.token", 7), "Position 1"),
        "token_as_word": (_plain(f"{POSITION}.token", "hello"), "not a token id"),
        "logprob_as_number": (_plain(f"{POSITION}.logprobs.7", -0.9), "Position 1"),
        "logprob_nan": (_plain(f"{POSITION}.logprobs.7", "nan"), "well-formed"),
        "position_without_logprobs": (_plain(f"{POSITION}.logprobs", {}), "no logprobs"),
        "too_many_entries": (_plain(f"{POSITION}.logprobs", _TOO_MANY), "at most 256"),
        "tail_under_1_0_0": (_plain(f"{POSITION}.logprobs", LISTED | {"tail": "-1"}), "not a token id"),
        "greedy_with_negative_id": (edited(GREEDY, {f"{POSITION}.token": "-1"}), "Position 1"),
        "greedy_all_masked": (edited(GREEDY, {f"{POSITION}.logprobs": {"7": "-inf"}}), "Position 1"),
    },
    "unknown_contract": {
        "newer_version": (_plain(f"{ARTIFACT}.contract_version", "2.0.0"), "unknown"),
        "other_domain": (_plain(f"{ARTIFACT}.seed_domain", "other"), "unknown"),
    },
    "unbounded_support": {
        "no_filter_under_1_0_0": (edited(WITH_TAIL, {f"{ARTIFACT}.contract_version": "1.0.0"}), "top_k"),
    },
    "greedy_needs_distance": {
        "greedy": (GREEDY, "Stage 2"),
        "greedy_ignores_filters": (edited(GREEDY, {"request.top_k": 5}), "Stage 2"),
    },
    "bad_signature": {
        "tampered_after_signing": (edited(signed(PLAIN), {f"{POSITION}.token": UNLISTED}), "signature"),
        "another_key": (_signed_as(_SIGNATURE, sign(PLAIN, 99)[1]), "signature"),
        "negated_key": (_signed_as(_SIGNATURE, bytes([_KEY[0] ^ 1]) + _KEY[1:]), "signature"),
        "key_off_the_curve": (_signed_as(_SIGNATURE, b"\x02" + (5).to_bytes(32)), "signature"),
        "zero_signature": (_signed_as(bytes(64)), "signature"),
        "s_at_the_order": (_signed_as(_R + _CURVE_ORDER.to_bytes(32)), "signature"),
        "empty_signature": (_signed_as(""), "signature"),
        "signature_with_newline": (_signed_as(_base64(_SIGNATURE) + "\n"), "signature"),
    },
    "incomplete_stream": {
        "first_chunk_lost": (_chunks(1, 2, 3), "missing"),
        "empty_first_chunk_lost": (edited(streamed(PLAIN, 5), {"response.0": ...}), "missing"),
        "middle_chunk_lost": (_chunks(0, 2, 3), "missing"),
        "chunk_repeated": (_chunks(0, 1, 1, 2, 3), "repeated"),
        "cut_short": (_chunks(0, 1), "ends without"),
        "usage_chunk_lost": (_chunks(0, 1, 2), "`usage`"),
        "chunk_after_the_end": (_chunks(0, 1, 2, 2, 3), "follows"),
    },
    "seed_rounded": {
        "seed_through_binary64": (edited(LARGE_SEED, {"request.seed": 2.0**53}), "rounding"),
    },
    "model_differs": {
        "other_model": (_plain("request.model", "n"), "another model"),
        "other_model_than_the_callers": (edited(PLAIN, {"request.model": "n", "model": "o"}), "another model"),
    },
    REFUSED: {
        "empty": (b"", "not valid JSON"),
        "trailing_comma": (_rewritten(b"}, ", b",}, "), "not valid JSON"),
        "invalid_utf8": (_rewritten(b"Hi", b"\xed\xa0\x80"), "UTF-8"),
        "utf16": ("\ufeff{}".encode("utf-16-le"), "UTF-8"),
        "nested_past_the_limit": (_rewritten(b"{", b'{"x":' + b"[" * 128 + b"]" * 128 + b","), "nesting"),
        "no_response": (_plain("response", ...), "`response`"),
        "no_inference_id": (_plain("request.inference_id", ...), "`inference_id`"),
        "field_name_in_upper_case": (_rewritten(b'"request"', b'"Request"'), "`request`"),
        "seed_2_63": (_plain("request.seed", 2**63), "64-bit"),
        "seed_as_list": (_plain("request.seed", [7]), "`seed`"),
        "fractional_top_k": (_plain("request.top_k", 1.5), "`top_k`"),
        "negative_temperature": (_plain("request.temperature", -1), "`temperature`"),
        "misspelt_policy": (_plain("polcy", "default"), "`policy`"),
        "misspelt_public_key": (_plain("publickey", "00"), "`public_key`"),
        "misspelt_profile": (_plain("Profiel", PIN["profile"]), "`profile`"),
        "unknown_stage": (_plain("stages", ["vote"]), "`stages`"),
        "signature_without_key": (_plain("signature", "00"), "together"),
    },
}
# fmt: on

DOCUMENTS = [
    Document(name, body, outcome, cause)
    for table in (
        _TABLE,
        delivery_vectors.TABLE,
        stored_vectors.TABLE,
        request_vectors.TABLE,
        route_vectors.TABLE,
    )
    for outcome, cases in table.items()
    for name, (body, cause) in cases.items()
]

RESPONSES = {
    "plain": PLAIN["response"],
    "tail": WITH_TAIL["response"],
    "tool_calls": WITH_CALLS["response"],
    "tool_calls_streamed": streamed(WITH_CALLS)["response"],
    "long_text": _plain(f"{MESSAGE}.content", "a" * 300)["response"],
    "keys_sort_as_utf8": _plain(
        f"{ARTIFACT}.setup", {"\U00010000": "", "\uffff": "", "\ud800": "", "": ""}
    )["response"],
    "stored_events": {"events": stored_vectors.LINES},
    "unreadable": {"choices": []},
}
