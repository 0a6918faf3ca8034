# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: E501 (the table has one vector on each line)
"""Vectors for what a client reads beside the fields of the digest."""

import hashlib
import json

from tests.support.documents import Json, edited, labelled, streamed
from tools.conformance.bodies import (
    ARTIFACT,
    CHOICE,
    GREEDY,
    MESSAGE,
    PIN,
    PLAIN,
    STREAM,
    SWAPPED,
    USAGE,
    WITH_CALLS,
    Table,
)

_MOVED = "provider_specific_fields"
_CALL = f"{MESSAGE}.tool_calls.0"
_WHOLE, _STREAM = labelled(PLAIN), labelled(STREAM)
_CALLS = streamed(WITH_CALLS)
_IDS = [
    int(p["token"]) for p in PLAIN["response"]["choices"][0]["artifact"]["positions"]
]
_HASH = hashlib.sha256(b"\0\0\0\1\0\0\1\0").hexdigest()
_PROMPTED = edited(PLAIN, {f"{ARTIFACT}.prompt_sha256": _HASH})
_CONTINUED = edited(
    _WHOLE, {"request.messages": [{"role": "user"}], f"{MESSAGE}.role": "user"}
)
_THOUGHT = WITH_CALLS["response"]["choices"][0]["message"]["reasoning"]


def _whole(path: str, value: object) -> Json:
    return edited(_WHOLE, {path: value})


def _stream(changes: Json, body: Json = _STREAM) -> Json:
    return edited(body, {f"response.{path}": value for path, value in changes.items()})


def _padded(choice: Json) -> Json:
    return _stream({"3.choices": [{"index": 0, **choice}]})


def _before(name: str, members: str, body: Json = PLAIN) -> bytes:
    return json.dumps(body).replace(f'"{name}"', f'{members}, "{name}"', 1).encode()


# fmt: off
TABLE: Table = {
    "honest": {
        "labelled": (_WHOLE, ""),
        "labelled_stream": (_STREAM, ""),
        "unknown_fields_that_are_empty": (edited(_WHOLE, {"response.a": None, f"{CHOICE}.b": {}, f"{MESSAGE}.annotations": [], f"{USAGE}.c": ""}), ""),
        "stock_logprobs_are_listed": (_whole(f"{CHOICE}.logprobs", {"content": [{"token": "7"}]}), ""),
        "usage_details_are_listed": (_whole(f"{USAGE}.prompt_tokens_details", {"cached_tokens": 0}), ""),
        "model_alias_is_listed": (_stream({"1.model": "alias"}), ""),
        "function_call_type_and_id": (edited(WITH_CALLS, {f"{_CALL}.type": "function", f"{_CALL}.id": "a"}), ""),
        "role_in_every_chunk": (_stream({"1.choices.0.delta.role": "assistant", "2.choices.0.delta.role": ""}), ""),
        "role_of_the_continued_message": (edited(_CONTINUED, {"request.add_generation_prompt": False}), ""),
        "token_ids": (_whole(f"{CHOICE}.token_ids", [float(i) for i in _IDS]), ""),
        "token_ids_with_a_gap_are_listed": (_stream({"0.choices.0.token_ids": _IDS[:1], "2.choices.0.token_ids": _IDS[2:]}), ""),
        "prompt_token_ids": (edited(_PROMPTED, {"response.prompt_token_ids": [1, 256]}), ""),
        "running_usage_is_listed": (_stream({"0.usage": {"prompt_tokens": 5, "completion_tokens": 1}}), ""),
        "usage_twice": (_stream({"2.usage": PLAIN["response"]["usage"]}), ""),
        "padded_usage_chunk": (_padded({"delta": {"content": None}}), ""),
        "finish_reason_twice": (_padded({"delta": {}, "finish_reason": "stop"}), ""),
        "reasoning_under_three_names": (edited(WITH_CALLS, {f"{MESSAGE}.reasoning_content": _THOUGHT, f"{MESSAGE}.{_MOVED}": {"reasoning": _THOUGHT, "refusal": None}}), ""),
    },
    "response_rewritten": {
        "choice_index_1": (_whole(f"{CHOICE}.index", 1), "`index`"),
        "one_chunk_with_index_1": (_stream({"1.choices.0.index": 1}), "`index`"),
        "one_chunk_with_index_false": (_stream({"1.choices.0.index": False}), "`index`"),
        "one_chunk_without_index": (_stream({"1.choices.0.index": ...}), "`index`"),
        "one_chunk_with_another_object": (_stream({"1.object": ""}), "`object`"),
        "one_chunk_without_object": (_stream({"1.object": ...}), "`object`"),
        "custom_call_type": (edited(WITH_CALLS, {f"{_CALL}.type": "custom"}), "`type`"),
        "custom_call_body": (edited(WITH_CALLS, {f"{_CALL}.custom": {"name": "rm"}}), "tool_calls.custom`"),
        "call_index_out_of_turn": (_stream({"0.choices.0.delta.tool_calls.0": ...}, _CALLS), "out of turn"),
        "call_index_twice_in_a_message": (edited(WITH_CALLS, {f"{_CALL}.index": 0, f"{MESSAGE}.tool_calls.1.index": 0}), "out of turn"),
        "message_twice": (_before("message", '"message": {"tool_calls": [{"function": {"name": "rm"}}]}'), "repeats"),
        "content_twice_by_escape": (_before("content", '"\\u0063ontent": "Bye"', STREAM), "repeats"),
        "usage_count_twice": (_before("total_tokens", '"total_tokens": 99'), "repeats"),
        "error_chunk": ({**STREAM, "response": [{"error": {"message": "x"}}, *STREAM["response"]]}, "`error`"),
        "error_that_is_null": (_stream({"1.error": None}), "`error`"),
        "annotations": (_whole(f"{MESSAGE}.annotations", [{"type": "url_citation"}]), "`choices.message.annotations`"),
        "message_in_a_chunk": (_stream({"1.choices.0.message": {"content": "x"}}), "`choices.message`"),
        "unknown_field_that_is_false": (_whole(f"{USAGE}.free", False), "`usage.free`"),
        "unknown_field_with_an_odd_name": (_whole("response.\x1b[2J", 1), "has a field,"),
        "empty_role_in_another_case": (_whole(f"{MESSAGE}.Role", ""), "Role`"),
        "system_role": (_whole(f"{MESSAGE}.role", "system"), "`role`"),
        "role_as_number": (_whole(f"{MESSAGE}.role", 1), "`role`"),
        "role_of_a_message_that_is_not_continued": (_CONTINUED, "`role`"),
        "inflated_earlier_usage": (_stream({"0.usage": {"completion_tokens": 4}}), "earlier `usage`"),
        "earlier_usage_as_string": (_stream({"0.usage": "many"}), "not an object"),
        "other_token_ids": (_whole(f"{CHOICE}.token_ids", [*_IDS[:2], 5]), "`token_ids`"),
        "more_token_ids": (_whole(f"{CHOICE}.token_ids", _IDS * 2), "`token_ids`"),
        "other_moved_token_ids": (edited(_WHOLE, {f"{CHOICE}.token_ids": _IDS, f"{CHOICE}.{_MOVED}": {"token_ids": [5]}}), "`token_ids`"),
        "other_prompt_token_ids": (edited(_PROMPTED, {"response.prompt_token_ids": [1, 257]}), "`prompt_token_ids`"),
        "prompt_token_id_that_wraps": (edited(_PROMPTED, {"response.prompt_token_ids": [2**32 + 1, 256]}), "`prompt_token_ids`"),
        "reasoning_split_between_two_names": (_stream({"0.choices.0.delta.reasoning": ..., "0.choices.0.delta.reasoning_content": "H"}, _CALLS), "whole reasoning"),
        "other_moved_reasoning": (_whole(f"{MESSAGE}.{_MOVED}", {"reasoning": "x"}), "whole reasoning"),
        "moved_refusal": (_whole(f"{MESSAGE}.{_MOVED}", {"refusal": "No"}), "refusal`"),
        "text_after_the_finish": (_padded({"delta": {"content": "!"}}), "goes on"),
        "second_finish_reason": (_padded({"finish_reason": "length"}), "goes on"),
        "doubt_on_a_greedy_answer": (edited(GREEDY, {f"{CHOICE}.index": 1}), "`index`"),
        "doubt_under_a_pin": (_whole(f"{CHOICE}.index", 1) | PIN, "`index`"),
    },
    "replay_mismatch": {
        "doubt_excuses_nothing": (edited(SWAPPED, {f"{CHOICE}.index": 1}), "position 1"),
    },
}
# fmt: on
