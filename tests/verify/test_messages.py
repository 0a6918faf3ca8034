# SPDX-License-Identifier: Apache-2.0
"""Reading Anthropic's /v1/messages, and showing any route as a conversation."""

import json

import pytest

from tests.support.messages import ANSWER, REQUEST, as_stream, events_of
from vllm_verify.choices import jobs_of
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.conversation import as_conversation
from vllm_verify.wire.message import HIDDEN_REASONING, Message, ToolCall
from vllm_verify.wire.request import read_job
from vllm_verify.wire.routes import Route

SAID = Message("One moment.", "Once more.", (ToolCall("weather", '{"city": "Ås"}'),))
EVENTS = events_of(ANSWER)
STREAM = as_stream(EVENTS)
PLAIN = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
FORMS = {
    "whole": ANSWER,
    "text": json.dumps(ANSWER),
    "events": EVENTS,
    "stream": STREAM,
    "lines": {"events": STREAM.splitlines()},
}


def read(response):
    body = {"request": REQUEST, "response": response, "draw": "any"}
    (case,) = jobs_of(read_job(body))
    return read_bare_answer(case.response)


@pytest.mark.parametrize("form", FORMS)
def test_every_stored_form_reads_alike(form):
    answer = read(FORMS[form])
    assert (answer.message, answer.finish_reason) == (SAID, "tool_calls")
    assert answer.usage == (39, 25, 64) and not answer.extras.anomalies
    assert Route.of(PLAIN, FORMS[form]) is Route.MESSAGES
    assert as_conversation(PLAIN, FORMS[form]).answers == [SAID]


def test_a_chat_answer_that_quotes_a_message_is_a_chat_answer():
    chat = {"choices": [{"message": {"content": json.dumps(ANSWER)}}]}
    for form in chat, json.dumps(chat), f"data: {json.dumps(chat)}\n\n", [chat]:
        assert Route.of(PLAIN, form) is Route.CHAT
    assert Route.of(PLAIN | {"inference_id": "1"}, ANSWER) is Route.CHAT
    with pytest.raises(BadRequest, match="Set `draw` to `any`"):
        read_job({"request": REQUEST, "response": ANSWER})


@pytest.mark.parametrize(
    "response",
    [
        # The client would pass over it, and so show other text than was checked.
        STREAM.replace("event: content_block_delta", "event: ping", 1),
        STREAM.replace("event: content_block_delta\n", "", 1),
        [*EVENTS, EVENTS[3]],
        [EVENTS[0], *EVENTS],
        [*EVENTS[:-2], EVENTS[7] | {"index": 0}, *EVENTS[-2:]],
        [*EVENTS[:-2], {"type": "error", "error": {}}, *EVENTS[-2:]],
        ANSWER | {"content": [{"type": "server_tool_use"}, *ANSWER["content"]]},
        ANSWER
        | {"content": [{"type": "text", "text": "a", "citations": [{"url": "a://b"}]}]},
    ],
    ids=range(8),
)
def test_what_a_client_may_read_otherwise_is_a_doubt(response):
    assert read(response).extras.anomalies


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (EVENTS[:-1], "incomplete_stream"),
        ([*EVENTS[:-2], EVENTS[-1]], "incomplete_stream"),
        ([EVENTS[0], *EVENTS[3:]], "malformed_response"),
        (ANSWER | {"content": "Hi"}, "malformed_response"),
        (ANSWER | {"stop_reason": None}, "malformed_response"),
        (ANSWER | {"usage": {"input_tokens": -1}}, "malformed_response"),
        ("<html>", "malformed_response"),
    ],
    ids=range(7),
)
def test_a_broken_answer_names_its_reason(response, reason):
    with pytest.raises(CheckFailed) as raised:
        read(response)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "block",
    [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "x"},
    ],
)
def test_hidden_thinking_is_noticed(block):
    assert HIDDEN_REASONING not in read(ANSWER).extras.unchecked
    hidden = ANSWER | {"content": [block, *ANSWER["content"][1:]]}
    assert HIDDEN_REASONING in read(hidden).extras.unchecked


def test_each_route_shows_as_a_conversation():
    shown = as_conversation(REQUEST, EVENTS[:9])
    roles = [message["role"] for message in shown.request["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "user"]
    assert shown.request["tools"][0]["function"]["name"] == "weather"
    assert shown.answers == [SAID._replace(tool_calls=())]

    two = {"choices": [{"index": 1, "text": "b"}, {"index": 0, "text": "a"}]}
    shown = as_conversation({"prompt": "Hi", "n": 2}, two)
    assert shown.request["messages"] == PLAIN["messages"]
    assert [answer.content for answer in shown.answers] == ["a", "b"]

    part = {"type": "output_text", "text": "a"}
    output = {"output": [{"type": "message", "content": [part]}]}
    shown = as_conversation({"input": "Hi"}, output)
    assert shown.request["messages"] == PLAIN["messages"]
    assert shown.answers == [Message("a", "", ())]


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("junk", [None, 7, "x", [7], [{"content": 7}], {"choices": 7}])
def test_junk_shows_as_nothing(route, junk):
    request = dict.fromkeys(("messages", "input", "system", "tools"), junk)
    shown = as_conversation(request, junk, route)
    assert not any(map(any, shown.answers))
    assert all(type(message) is dict for message in shown.request["messages"])
