# SPDX-License-Identifier: Apache-2.0
"""What a client is given has been checked, and what chat takes can be validated."""

import itertools
import json
from collections import Counter

import pydantic
import pytest

from tests.support.documents import edited, event_lines, labelled, signed, streamed
from tests.support.replayed_client import stream_of
from tests.v1.validation import fuzzing
from tests.v1.validation.verifiers import python_verify
from tools.conformance.bodies import MESSAGE, PIN, PLAIN, WITH_CALLS
from vllm.validation.cases import read_contract_job, read_contract_request
from vllm.validation.replay import read_claim
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

BODY = signed(labelled(streamed(WITH_CALLS))) | PIN
for call in BODY["response"][0]["choices"][0]["delta"]["tool_calls"]:
    call |= {"type": "function", "id": f"call-{call['index']}"}


def delivered(events):
    """The parts of the joined completion that an application acts on."""
    with stream_of(events) as stream:
        completion = stream.get_final_completion()
    (choice,) = completion.choices
    message = choice.message
    calls = [(c.function.name, c.function.arguments) for c in message.tool_calls]
    texts = message.content, message.reasoning, message.refusal or None
    return texts, calls, choice.finish_reason, message.annotations or None


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_an_honest_stream_gives_the_client_what_was_signed():
    signed_view = delivered("\n\n".join([*event_lines(BODY["response"]), ""]))
    seen = Counter()
    for name, events in fuzzing.event_streams(BODY["response"], seed=0, count=1500):
        result = python_verify(json.dumps(BODY | {"response": events}).encode())
        seen[result["reason"]] += 1
        if result["fault"] == "unknown":
            assert result["reason"] in ("bad_signature", "incomplete_stream"), name
        if result["verdict"] == "honest":
            try:
                view = delivered(events)
            except (AssertionError, AttributeError, TypeError, ValueError):
                seen["client raised"] += 1  # So nobody is misled.
            else:
                assert view == signed_view, (name, events)
    assert min(seen[None], seen["response_rewritten"], seen["bad_signature"]) > 50
    assert seen["client raised"] < seen[None] / 5


def test_a_doubt_leaves_a_claim_to_measure_and_excuses_nothing():
    case = read_contract_job(edited(PLAIN, {f"{MESSAGE}.annotations": [{"url": "x"}]}))
    claim = read_claim(case, ValidationResponse())
    (anomaly,) = claim.differences
    assert (anomaly.reason, anomaly.withholds_honest) == (
        Reason.RESPONSE_REWRITTEN,
        True,
    )
    assert not anomaly.can_change
    assert len(claim.artifact.positions) == 3


@pytest.mark.parametrize(("name", "kind"), [("seed", int), ("presence_penalty", float)])
def test_every_short_number_that_pydantic_takes_has_its_value(name, kind):
    adapter, taken = pydantic.TypeAdapter(kind), 0
    for size in range(1, 6):
        for text in map("".join, itertools.product("01+-._e\u2003", repeat=size)):
            try:
                value = adapter.validate_python(text)
            except pydantic.ValidationError:
                continue
            if kind is int or abs(value) <= 2:
                sent = read_contract_request({"inference_id": "a", name: text})
                assert {"seed": sent.seed, **sent.sampling}[name] == value, text
                taken += 1
    assert taken > 500
