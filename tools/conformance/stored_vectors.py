# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: E501 (the table has one vector on each line)
"""Vectors for the forms in which gateways, clients and stores leave a response."""

import json

from tests.support.documents import Json, edited, event_lines, streamed
from tools.conformance.bodies import (
    ARTIFACT,
    CHOICE,
    MESSAGE,
    PIN,
    PLAIN,
    REFUSED,
    STREAM,
    SWAPPED,
    Table,
)

LINES = event_lines(STREAM["response"])

_FIRST, _SECOND, _FINISH, _USAGE, _DONE = LINES
_MORE = 'data: {"choices": [{"delta": {"content": "!"}}]}'
_BARE = edited(PLAIN, {ARTIFACT: ...})
_PARSED = edited(_BARE, {f"{MESSAGE}.parsed": None})
_FIRST_PIECE = edited(
    PLAIN,
    {
        ARTIFACT: STREAM["response"][0]["choices"][0]["artifact"],
        f"{CHOICE}.artifact_offset": 0,
    },
)
_PROMPT_TOKENS = "response.2.choices.0.artifact.prompt_tokens"
_NO_USAGE = edited(STREAM, {_PROMPT_TOKENS: PLAIN["response"]["usage"]["prompt_tokens"], "response.3": ...})  # fmt: skip


def _stored(response: object) -> Json:
    return {**PLAIN, "response": response}


def _raw(*events: str, end: str = "\n\n") -> Json:
    return _stored("\n\n".join(events) + end)


def _moved(body: Json) -> Json:
    body = edited(body, {})
    response = body["response"]
    for part in response if isinstance(response, list) else [response]:
        for choice in part["choices"]:
            names = [name for name in choice if name.startswith("artifact")]
            choice["provider_specific_fields"] = {n: choice.pop(n) for n in names}
    return body


def _nested(depth: int) -> str:
    return f'data: {{"metrics": {"[" * depth}{"]" * depth}}}'


# fmt: off
TABLE: Table = {
    "honest": {
        "moved_artifact": (_moved(PLAIN), ""),
        "moved_pieces": (_moved(STREAM), ""),
        "usage_dropped_by_a_gateway": (_NO_USAGE, ""),
        "finish_split_off_and_usage_dropped": (edited(_NO_USAGE, {"response": [*edited(_NO_USAGE, {"response.2.choices.0.finish_reason": None})["response"], {"choices": [{"finish_reason": "length"}]}]}), ""),
        "json_text": (_stored("\ufeff" + json.dumps(PLAIN["response"])), ""),
        "json_text_of_events": (_stored(json.dumps({"events": LINES})), ""),
        "stored_events": (_stored({"events": LINES}), ""),
        "stored_chunks": (_stored({"events": STREAM["response"]}), ""),
        "list_of_lines_without_done": (_stored(LINES[:-1]), ""),
        "list_of_whole_events": (_stored([f"{line}\n\n" for line in LINES]), ""),
        "raw_events": (_raw(*LINES), ""),
        "raw_events_with_cr": (_stored("\r\r".join(LINES[:3]) + "\r\n\r\n".join(["", *LINES[3:]])), ""),
        "raw_events_without_blank_lines": (_stored("\n".join(LINES)), ""),
        "comments_ids_and_no_space": (_raw(": hello", *(f"event: message\nid: 1\nretry: 5\ndata:{line[6:]}" for line in LINES)), ""),
        "event_of_two_lines": (_raw(_FIRST.replace(', "artifact"', ',\ndata: "artifact"'), *LINES[1:]), ""),
        "line_separator_in_an_event": (_raw(*(line.replace("\\u00e9", "\u2028\x85") for line in LINES)), ""),
        "event_nested_to_the_limit": (_raw(_nested(125), *LINES), ""),
        "one_chunk_joined_by_a_client": (edited(PLAIN, {f"{CHOICE}.artifact_offset": 0, f"{MESSAGE}.parsed": None}), ""),
    },
    "replay_mismatch": {
        "swapped_token_in_stored_events": (_stored({"events": event_lines(streamed(SWAPPED)["response"])}), "position 1"),
        "swapped_token_in_a_moved_artifact": (_moved(SWAPPED), "position 1"),
    },
    "response_rewritten": {
        "space_before_data": (_raw(_FIRST, " " + _MORE, *LINES[1:]), "not part of an event"),
        "byte_order_mark_before_data": (_raw("\ufeff" + _MORE, *LINES), "not part of an event"),
        "event_of_another_type": (_raw(_FIRST, "event: thread.x\n" + _MORE, *LINES[1:]), "another type"),
        "event_without_data": (_raw(_FIRST, "id: 1", *LINES[1:]), "no data"),
        "one_blank_line_lost": (_raw(f"{_FIRST}\n{_SECOND}", *LINES[2:]), "blank line"),
        "event_after_done": (_raw(*LINES, _MORE), "after `[DONE]`"),
        "last_event_not_ended": (_raw(*LINES[:-1], end="\n"), "not complete"),
        "last_event_not_json": (_stored([*LINES[:-1], _MORE[:-1]]), "not complete"),
        "field_beside_events": (_stored({"events": LINES, "text": "Bye"}), "`text`"),
    },
    "malformed_response": {
        "text_that_is_not_json": (_stored("Bad Gateway"), "not JSON"),
        "text_with_a_second_response": (_stored('1, "response": ' + json.dumps(PLAIN["response"])), "not JSON"),
        "prompt_tokens_that_are_no_count": (edited(_NO_USAGE, {_PROMPT_TOKENS: -1}), "not a count"),
        "damaged_event": (_raw(_FIRST, "data: {oops", *LINES[1:]), "not JSON"),
        "two_chunks_in_one_event": (_raw(f"{_FIRST},{_SECOND[6:]}", *LINES[2:]), "not JSON"),
        "chunks_cut_at_other_places": (_raw(f"{_FIRST},{_SECOND[6:]},{{}}", 'data: {"metrics": [1', "data: 2]}", *LINES[2:]), "not JSON"),
        "event_that_is_not_utf8": (_raw(_FIRST.replace("H", "\ud800"), *LINES[1:]), "not JSON"),
        "choices_in_another_case_beside_events": (_stored({"events": LINES, "Choices": []}), "another case"),
    },
    "incomplete_stream": {
        "events_cut_in_the_middle": (_raw(_FIRST, _SECOND[:40], end=""), "ends without"),
        "done_too_early": (_raw(_FIRST, _DONE, *LINES[1:]), "ends without"),
        "no_events": (_stored({"events": []}), "ends without"),
        "space_before_a_piece": (_raw(_FIRST, " " + _SECOND, _FINISH, _USAGE, _DONE), "missing"),
        "finish_chunk_rebuilt_without_its_piece": (edited(STREAM, {"response.2.choices.0.artifact": ...}), "last positions"),
        "joined_for_a_streamed_request": (edited(_BARE, {"request.stream": True}) | PIN, "Save the chunks"),
        "joined_by_the_openai_client": (_PARSED, "Save the chunks"),
        "joined_with_its_first_piece": (_FIRST_PIECE, "Save the chunks"),
        "joined_without_usage": (edited(_FIRST_PIECE, {"response.usage": None}), "Save the chunks"),
    },
    "missing_evidence": {
        "looks_joined_under_a_pin": (_PARSED | PIN, "no artifact"),
        "first_piece_under_a_pin": (_FIRST_PIECE | PIN, "only a piece"),
        "events_beside_choices": (edited(_BARE, {"response.events": LINES}), "no artifact"),
    },
    REFUSED: {
        "event_nested_past_the_limit": (_raw(_nested(126), *LINES), "nesting"),
        "last_event_nested_past_the_limit": (_raw(*LINES[:-1], _nested(200)), "nesting"),
    },
}
# fmt: on
