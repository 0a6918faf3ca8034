# SPDX-License-Identifier: Apache-2.0
"""Verdicts, digests and signatures of whole documents, with no model."""

import hashlib
import json
import random

import pytest

from tests.support.documents import edited, honest_body, sign, signed, streamed
from tests.v1.validation.fuzzing import FIXTURES
from tests.v1.validation.go_command import GoRefusal, go_verify
from tests.v1.validation.verifiers import python_verify
from tests.v1.validation.verifiers import verify as verify
from tools.conformance.bodies import (
    ARTIFACT,
    CHOICE,
    MESSAGE,
    PLAIN,
    POSITION,
    REFUSED,
    SAMPLING,
    USAGE,
    WITH_CALLS,
)
from tools.conformance.document_vectors import DOCUMENTS
from vllm.validation.cases import read_contract_job
from vllm.validation.replay import read_claim
from vllm.validation.wire.answer import read_answer
from vllm.validation.wire.answer_digest import answer_digest
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, CheckFailed


def digest_of(body):
    return answer_digest(read_answer(body["response"]))


def test_each_outcome_is_reached_by_the_right_check(verify):
    for name, body, intended, cause in DOCUMENTS:
        try:
            result = verify(body)
            outcome, detail = result["reason"] or result["verdict"], result["detail"]
        except (BadRequest, GoRefusal) as error:
            outcome, detail = REFUSED, str(error)
        assert outcome == intended, (name, detail)
        assert cause in detail if cause else detail is None, (name, detail)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_real_answers_give_the_same_json_in_go(path):
    result = python_verify(path.read_bytes())
    assert result == go_verify(path.read_bytes())
    greedy = "greedy" in path.name
    assert result["reason"] == ("greedy_needs_distance" if greedy else None)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_re_encoding_changes_nothing(path, verify):
    def as_floats(text):
        return json.loads(text, parse_int=float, object_hook=without_nulls)

    def without_nulls(fields):
        return {name: value for name, value in fields.items() if value is not None}

    text = path.read_text()
    rewritten = json.dumps(as_floats(text), sort_keys=True, indent="\t")
    assert verify(rewritten.replace("\n", "\r\n").encode()) == verify(text.encode())


def test_positions_are_checked_when_stage_1_is_left_out():
    body = edited(PLAIN, {"stages": ["distance"], f"{POSITION}.token": "999"})
    result = ValidationResponse()
    read_claim(read_contract_job(body), result)
    assert result.replay is None
    with pytest.raises(CheckFailed, match="Position 1 is not well formed"):
        read_claim(read_contract_job(edited(body, {f"{POSITION}.token": "-1"})), result)


def test_digest_follows_the_documented_encoding():
    body = honest_body([{"2": "-inf", "10": "-0.5"}])
    strings = [
        *("vllm-verifiable-answer-v1", "1.0.0", "gonka-deterministic-sampling-v1"),
        *("id-1", "7", "m", "00"),
        *("2", "temperature", "0.7", "top_k", "20"),
        *("1", "max_tokens", "9"),
        *("1", "10", "2", "10", "-0.5", "2", "-inf"),
        *("Hi é", "", "0", "stop", "5", "1", "6"),
    ]
    encoded = b"".join(len(s.encode()).to_bytes(4) + s.encode() for s in strings)
    assert digest_of(body) == hashlib.sha256(encoded).digest()


def test_every_bound_field_changes_the_digest(verify):
    call = f"{MESSAGE}.tool_calls.0.function"
    calls = WITH_CALLS["response"]["choices"][0]["message"]["tool_calls"]
    changes = [
        {},
        {f"{ARTIFACT}.contract_version": "1.1.0"},
        *({f"{ARTIFACT}.{n}": "1"} for n in ("inference_id", "seed", "model")),
        {f"{ARTIFACT}.prompt_sha256": "01"},
        *({f"{SAMPLING}.{n}": "0.5"} for n in ("temperature", "top_p", "min_p")),
        *({f"{SAMPLING}.{n}_penalty": "0.5"} for n in ("presence", "frequency")),
        {f"{SAMPLING}.repetition_penalty": "0.5"},
        {f"{SAMPLING}.top_k": 21},
        {f"{ARTIFACT}.setup.max_tokens": "8"},
        {f"{ARTIFACT}.setup.grammar": ""},
        {f"{POSITION}.token": "8"},
        {f"{POSITION}.logprobs.7": "-0.90"},
        {f"{POSITION}.logprobs.7": ..., f"{POSITION}.logprobs.8": "-0.9"},
        {POSITION: ...},
        *({f"{MESSAGE}.content": text} for text in ("Hi", "\ud800", "\ufffd")),
        {f"{MESSAGE}.reasoning": "Hm"},
        {f"{call}.name": "other"},
        {f"{call}.arguments": '{"city":"Oslo"}'},
        {f"{MESSAGE}.tool_calls": calls[::-1]},
        {f"{CHOICE}.finish_reason": "length"},
        *({f"{USAGE}.{n}_tokens": 4} for n in ("prompt", "completion", "total")),
        # The same bytes, on the other side of a boundary.
        {f"{MESSAGE}.content": "Hi éH", f"{MESSAGE}.reasoning": "m \U0001f914"},
        {f"{ARTIFACT}.model": "m0", f"{ARTIFACT}.prompt_sha256": "0"},
    ]
    digests = {verify(edited(WITH_CALLS, change))["digest"] for change in changes}
    assert len(digests - {None}) == len(changes)


def test_what_gateways_rewrite_leaves_the_digest_alone(verify):
    changes = {
        "response.id": "another",
        f"{MESSAGE}.role": "assistant",
        f"{MESSAGE}.refusal": "",
        f"{MESSAGE}.reasoning": ...,
        f"{MESSAGE}.reasoning_content": "Hm \U0001f914",
        f"{MESSAGE}.tool_calls.0.id": "call-1",
        f"{USAGE}.total_tokens": ...,
        f"{SAMPLING}.top_p": ...,
    }
    unchecked = {"unchecked": ["choices.message.tool_calls.id", "id"]}
    assert verify(edited(WITH_CALLS, changes)) == verify(WITH_CALLS) | unchecked


def test_a_top_k_that_binary64_rounds_leaves_the_digest_alone(verify):
    body = honest_body(top_k=2**63 - 1)
    as_javascript = json.dumps(body).replace(str(2**63 - 1), "9223372036854776000")
    assert verify(as_javascript.encode()) == verify(body)
    assert verify(body)["verdict"] == "honest"


@pytest.mark.parametrize("pieces", [1, 2, 3, 20])
def test_a_stream_gives_the_result_of_the_whole_answer(pieces, verify):
    assert verify(streamed(WITH_CALLS, pieces)) == verify(WITH_CALLS)


def test_no_lost_or_moved_chunk_is_fraud_or_honest(verify):
    body = streamed(honest_body([{"1": "-1", "2": "-1"}] * 4), 4)
    chunks = body["response"]
    damaged = [chunks[:i] + chunks[i + 1 :] for i in range(5)]
    damaged += [chunks[: i + 1] + chunks[i:] for i in range(4)]
    damaged += [
        [*chunks[:i], chunks[i + 1], chunks[i], *chunks[i + 2 :]] for i in range(3)
    ]
    for response in damaged:
        assert verify({**body, "response": response})["reason"] == "incomplete_stream"


def test_signatures_of_random_keys_hold_until_one_bit_flips(verify):
    rng = random.Random(0)
    for _ in range(12):
        secret = rng.randrange(1, 2**255)
        assert verify(signed(PLAIN, secret))["verdict"] == "honest"
        both = int.from_bytes(b"".join(sign(PLAIN, secret)))
        flipped = (both ^ 1 << rng.randrange(97 * 8)).to_bytes(97).hex()
        result = verify(
            PLAIN | {"signature": flipped[:128], "public_key": flipped[128:]}
        )
        assert (result["verdict"], result["reason"]) == (
            "inconclusive",
            "bad_signature",
        )
