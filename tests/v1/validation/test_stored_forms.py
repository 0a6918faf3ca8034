# SPDX-License-Identifier: Apache-2.0
"""Real answers, after what gateways, clients and stores do to them."""

import json

import pytest

from tests.support.documents import edited, event_lines, signed
from tests.support.replayed_client import stream_of
from tests.v1.validation.cli_runner import sample
from tests.v1.validation.go_command import GoRefusal
from tests.v1.validation.verifiers import verify as verify
from tools.conformance.bodies import PIN
from vllm_verify.wire.document import MAX_CONTAINERS, OverLimit
from vllm_verify.wire.events import MAX_EVENT_LINES

STREAM, WHOLE = sample("stream"), sample("1.1.0")
CHUNKS = STREAM["response"]


def outcome(result):
    return result["verdict"], result["reason"], result["fault"]


def move_unknown_fields(response):
    (choice,) = response["choices"]
    known = {"index", "delta", "message", "finish_reason", "logprobs"}
    moved = {name: value for name, value in choice.items() if name not in known}
    choice = {name: choice[name] for name in choice.keys() & known}
    return response | {"choices": [choice | {"provider_specific_fields": moved}]}


def pad_usage(chunks):
    *rest, last = chunks
    padding = {"choices": [{"index": 0, "delta": {}}]}
    return [*rest, last | {"usage": None}, last | padding]


GATEWAYS = {
    "none": list,
    "moves fields": lambda chunks: list(map(move_unknown_fields, chunks)),
    "pads usage": pad_usage,
    "drops the textless chunk": lambda chunks: chunks[1:],
}
STORES = {
    "chunks": list,
    "JSON text": json.dumps,
    "node": lambda chunks: {"events": event_lines(chunks)},
    "raw": lambda chunks: "\r\n\r\n".join(event_lines(chunks)),
}


@pytest.mark.parametrize("gateway", GATEWAYS)
@pytest.mark.parametrize("store", STORES)
def test_a_signed_stream_survives(gateway, store, verify):
    body = signed(STREAM) | PIN
    result = verify(body | {"response": STORES[store](GATEWAYS[gateway](CHUNKS))})
    assert result == verify(body)
    assert result["verdict"] == "honest"


def test_a_signed_completion_survives(verify):
    body = signed(WHOLE) | {"response": move_unknown_fields(WHOLE["response"])}
    assert verify(body) == verify(WHOLE)


@pytest.mark.parametrize(
    "chunks", [CHUNKS, CHUNKS[1:]], ids=["role first", "piece first"]
)
@pytest.mark.parametrize("options", [{}, {"exclude_none": True}])
def test_a_stream_that_the_openai_client_joined_gets_advice(chunks, options, verify):
    # The helper refuses an answer that ran out of tokens.
    chunks = [*chunks[:-1], edited(chunks[-1], {"choices.0.finish_reason": "stop"})]
    with stream_of("\n\n".join([*event_lines(chunks), ""])) as stream:
        joined = stream.get_final_completion().model_dump(mode="json", **options)
    bodies = [STREAM | PIN]
    if not options:  # A caller of the helper never writes `stream` itself.
        bodies.append(edited(STREAM, {"request.stream": ...}))
    for body in bodies:
        result = verify(body | {"response": joined})
        assert outcome(result) == ("inconclusive", "incomplete_stream", "unknown")
        assert "Save the chunks" in result["detail"]


def test_chunks_that_the_openai_client_saved_are_honest(verify):
    with stream_of("\n\n".join([*event_lines(CHUNKS), ""])) as stream:
        chunks = [e.chunk.model_dump(mode="json") for e in stream if e.type == "chunk"]
    assert verify(STREAM | {"response": chunks}) == verify(STREAM)


def test_events_cut_anywhere_blame_nobody(verify):
    text = "\n\n".join(event_lines(CHUNKS)[:-1])
    for end in range(len("data:"), len(text), 97):
        result = verify(STREAM | PIN | {"response": text[:end]})
        assert outcome(result) == ("inconclusive", "incomplete_stream", "unknown"), end


@pytest.mark.parametrize(
    ("events", "unit"),
    [
        (
            ["data: [" + "[]," * (MAX_CONTAINERS // 16) + "0]"] * 17,
            "arrays and objects",
        ),
        (["data: {}" + "\r" * (MAX_EVENT_LINES // 2)] * 2, "lines of events"),
    ],
    ids=["containers", "lines"],
)
def test_limits_hold_over_all_events_together(events, unit, verify):
    body = STREAM | {"response": {"events": [f"{event}\n" for event in events]}}
    with pytest.raises((OverLimit, GoRefusal), match=f"over the limit of .* {unit}"):
        verify(body)
