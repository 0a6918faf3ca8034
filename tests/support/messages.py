# SPDX-License-Identifier: Apache-2.0
"""Requests and answers of Anthropic's /v1/messages."""

import json

SCHEMA = {"properties": {"city": {"type": "string"}}}
REQUEST = {
    "model": "tiny",
    "max_tokens": 1100,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief. ", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "Use tools."},
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["END"],
    "messages": [
        {"role": "user", "content": "Is it wet in Tromsø?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": "s"},
                {"type": "text", "text": "I will see."},
                {
                    "type": "tool_use",
                    "id": "call-1",
                    "name": "weather",
                    "input": {"city": "Tromsø"},
                },
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "call-1",
                    "content": [{"type": "text", "text": t} for t in ("Rain", "4 C")],
                },
                {"type": "text", "text": "And in Oslo?"},
            ],
        },
    ],
}
ANSWER = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "tiny",
    "content": [
        {"type": "thinking", "thinking": "Once more.", "signature": "s"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "2", "name": "weather", "input": {"city": "Ås"}},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 7, "cache_read_input_tokens": 32, "output_tokens": 25},
}


def events_of(answer):
    start = answer | {"content": [], "stop_reason": None}
    start["usage"] = answer["usage"] | {"output_tokens": 1}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(answer["content"]):
        kind = name = block["type"]
        empty, text = {name: ""}, block.get(name)
        if kind == "tool_use":
            kind, name, empty = "input_json", "partial_json", {"input": {}}
            text = json.dumps(block["input"], ensure_ascii=False)
        deltas = ({"type": f"{kind}_delta", name: t} for t in (text[:4], text[4:]))
        own = [
            {"type": "content_block_start", "content_block": block | empty},
            *({"type": "content_block_delta", "delta": delta} for delta in deltas),
            {"type": "content_block_stop"},
        ]
        events += (event | {"index": index} for event in own)
    ending = {
        "type": "message_delta",
        "delta": {"stop_reason": answer["stop_reason"]},
        "usage": {"output_tokens": answer["usage"]["output_tokens"]},
    }
    return [*events, ending, {"type": "message_stop"}]


def as_stream(events):
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
