# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: E501 (the table has one vector on each line)
"""Documents with several choices, and those of the other two routes."""

import json
from itertools import chain

from tests.support.documents import (
    LISTED,
    Json,
    draw_positions,
    edited,
    signed,
    streamed,
)
from tools.conformance.bodies import PIN, PLAIN, REFUSED, UNLISTED, WITH_CALLS, Table
from vllm.validation.seeds import choice_domain


def _choice(index: int) -> Json:
    artifact = "response.choices.0.artifact"
    return edited(
        PLAIN,
        {
            f"{artifact}.seed_domain": choice_domain(index),
            f"{artifact}.positions": draw_positions(
                PLAIN["request"], [LISTED] * 6, index
            ),
            f"{artifact}.setup": {"request.seed": "7", "request.n": "2"},
        },
    )


def _two_choices(stream: bool) -> Json:
    usage = {"prompt_tokens": 5, "completion_tokens": 12, "total_tokens": 17}
    bodies = [_choice(0), _choice(1)]
    parts = [
        streamed(b)["response"][:-1] if stream else [b["response"]] for b in bodies
    ]
    choices = [
        [chunk["choices"][0] | {"index": index} for chunk in part]
        for index, part in enumerate(parts)
    ]
    in_turn = list(chain.from_iterable(zip(*choices, strict=True)))
    chunks = [*({"choices": [c]} for c in in_turn), {"choices": [], "usage": usage}]
    response = chunks if stream else {"choices": in_turn, "usage": usage}
    return {"request": PLAIN["request"] | {"n": 2}, "response": response}


def _as_completion(body: Json) -> Json:
    body = edited(body, {"request.prompt": "Hi"})
    response = body["response"]
    for chunk in response if isinstance(response, list) else [response]:
        chunk["object"] = "text_completion"
        for choice in chunk["choices"]:
            choice["text"] = (choice.pop("message", None) or choice.pop("delta"))[
                "content"
            ]
    return body


def _as_response(body: Json) -> Json:
    (choice,) = body["response"]["choices"]
    message = choice["message"]
    output = [
        {"type": kind, "content": [{"type": part, "text": message[name]}]}
        for kind, part, name in (
            ("reasoning", "reasoning_text", "reasoning"),
            ("message", "output_text", "content"),
        )
    ]
    output += [
        {"type": "function_call", **c["function"]} for c in message["tool_calls"]
    ]
    usage = {"input_tokens": 5, "output_tokens": 3, "total_tokens": 8}
    response = {"status": "completed", "output": output, "usage": usage}
    request = body["request"] | {"input": "Hi"}
    return {"request": request, "response": response | {"artifact": choice["artifact"]}}


def _as_events(body: Json) -> Json:
    events: list[Json] = [{"type": "created", "response": {"output": []}}]
    for index, item in enumerate(body["response"]["output"]):
        if item["type"] == "function_call":
            kind, name, opened = (
                "function_call_arguments",
                "arguments",
                {"arguments": ""},
            )
            text, closing = item["arguments"], []
        else:
            (part,), name, opened = item["content"], "text", {"content": []}  # type: ignore[dict-item]
            kind, text = part["type"], part["text"]
            closing = [{"type": "content_part.done", "part": part}]
        events += [
            {"type": "output_item.added", "item": item | opened},
            {"type": f"{kind}.delta", "delta": text, "output_index": index},
            {"type": f"{kind}.done", name: text},
            *closing,
            {"type": "output_item.done", "item": item},
        ]
    events.append({"type": "completed", "response": body["response"]})
    typed = [event | {"type": f"response.{event['type']}"} for event in events]
    return json.loads(json.dumps(body | {"response": typed}))


TWO, TWO_STREAMED = _two_choices(False), _two_choices(True)
COMPLETION = _as_completion(PLAIN)
RESPONSE = _as_response(WITH_CALLS)
EVENTS = _as_events(RESPONSE)
_RAW = "".join(
    f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in EVENTS["response"]
)
_SECOND = "response.choices.1"
_COPIED = edited(TWO, {_SECOND: TWO["response"]["choices"][0] | {"index": 1}})
_FANNED_OUT = edited(_COPIED, {f"response.choices.{i}.artifact.setup": {"request.seed": "7"} for i in (0, 1)})  # fmt: skip
_TAKEN_OUT = edited(_choice(1), {"response.usage": {"prompt_tokens": 5, "completion_tokens": 6}})  # fmt: skip

# fmt: off
TABLE: Table = {
    "honest": {
        "two_choices": (TWO, ""),
        "two_choices_streamed": (TWO_STREAMED, ""),
        "two_choices_signed": (signed(TWO), ""),
        "two_choices_in_another_order": (edited(TWO, {"response.choices": TWO["response"]["choices"][::-1]}), ""),
        "completion": (COMPLETION, ""),
        "completion_streamed": (_as_completion(streamed(PLAIN)), ""),
        "two_completions_streamed": (_as_completion(TWO_STREAMED), ""),
        "response": (signed(RESPONSE), ""),
        "response_events": (EVENTS, ""),
        "response_raw_events": (EVENTS | {"response": _RAW}, ""),
    },
    "parameter_mismatch": {
        "copied_choice": (_COPIED, "Choice 1: The artifact's `seed_domain`"),
        "fanned_out_under_a_pin": (_FANNED_OUT | PIN, "`seed_domain`"),
    },
    "replay_mismatch": {
        "copied_choice_relabelled": (edited(_COPIED, {f"{_SECOND}.artifact.seed_domain": choice_domain(1)}), "Choice 1"),
        "response_with_a_swapped_token": (edited(RESPONSE, {"response.artifact.positions.1.token": UNLISTED}), "position 1"),
    },
    "request_differs": {
        "fanned_out_by_a_gateway": (_FANNED_OUT, "`n`"),
        "one_choice_taken_out": (_TAKEN_OUT, "`n`"),
    },
    "usage_mismatch": {
        "two_choices_overbilled_signed": (signed(edited(TWO, {"response.usage.completion_tokens": 13})), "claims 7"),
    },
    "bill_differs": {
        "two_choices_overbilled": (edited(TWO, {"response.usage.completion_tokens": 13}), "Choice 0"),
        "response_overbilled": (edited(RESPONSE, {"response.usage.output_tokens": 4}), "claims 4"),
    },
    "finish_mismatch": {
        "response_over_its_limit": (edited(RESPONSE, {"request.max_output_tokens": 2}), "is 2"),
    },
    "bad_signature": {
        "second_choice_changed_after_signing": (edited(signed(TWO), {f"{_SECOND}.message.content": "!"}), "not this key's"),
    },
    "malformed_response": {
        "missing_choice": (edited(TWO, {_SECOND: ...}), "each of its 2"),
        "choice_beyond_n": (edited(TWO, {f"{_SECOND}.index": 2}), "not below"),
        "completion_with_a_message": (edited(COMPLETION, {"response.choices.0.message": {}}), "has a `message`"),
    },
    "incomplete_stream": {
        "second_choice_cut_short": (edited(TWO_STREAMED, {"response.5": ...}), "without a `finish_reason`"),
        "events_cut_short": (EVENTS | {"response": EVENTS["response"][:-1]}, "does not end"),
    },
    "response_rewritten": {
        "other_delta": (edited(EVENTS, {"response.2.delta": "!"}), "do not add up"),
        "other_done_item": (edited(EVENTS, {"response.5.item.content.0.text": "!"}), "do not add up"),
        "unknown_event": (edited(EVENTS, {"response.0.type": "response.refusal.delta"}), "no tokens explain"),
        "unknown_item": (edited(RESPONSE, {"response.output.0.type": "web_search_call"}), "no tokens explain"),
        "reasoning_summary": (edited(RESPONSE, {"response.output.0.summary": ["!"]}), "nothing vouches"),
        "other_output_text": (edited(RESPONSE, {"response.output_text": "!"}), "`output_text`"),
    },
    REFUSED: {
        "too_many_choices": (edited(TWO, {"request.n": 1025}), "1 to 1024"),
    },
}
# fmt: on
