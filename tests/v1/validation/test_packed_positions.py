# SPDX-License-Identifier: Apache-2.0
"""The native reader of positions against the plain Python path."""

import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest

from tests.support.documents import edited, honest_body, streamed
from tests.v1.sample.native_build import needs_native
from tests.v1.validation import fuzzing
from tools.conformance.bodies import ARTIFACT, PLAIN
from tools.conformance.document_vectors import DOCUMENTS
from vllm.v1.sample import exact_draw
from vllm.v1.sample.deterministic_utils import CONTRACTS, DrawRule
from vllm.validation.cases import read_contract_job
from vllm.validation.draws import PositionStatus, draw_natively, lay_out_draws
from vllm.validation.replay import read_claim
from vllm.validation.wire.answer import read_answer
from vllm.validation.wire.positions import (
    PackedPositions,
    Position,
    decode_packed,
    pack_positions,
)
from vllm_verify.differences import raise_gravest
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import decode_metered

pytestmark = needs_native


def as_json(body):
    def unpack(packed):
        return [position._asdict() for position in packed]

    return json.dumps(body, default=unpack, sort_keys=True)


def as_bits(draws):
    return [a.tobytes() if a.dtype == float else a.tolist() for a in draws]


def outcome(decode, data):
    """All that a validator takes from a body."""
    result, draws = ValidationResponse(), None
    try:
        body = decode(data)
        case = read_contract_job(body)
        with result.concluding():
            replayed = read_claim(case, result)
            raise_gravest((), replayed.differences)
            artifact, seed = replayed.artifact, case.request.base_seed
            draws = as_bits(
                lay_out_draws(
                    artifact.positions, replayed.rule, artifact.contract, seed
                )
            )
    except BadRequest as error:
        return {"reason": "refused"}, str(error)
    return result.model_dump(mode="json"), as_json(body), draws


def compare(bodies, monkeypatch):
    """Count the outcomes of the bodies in which the scanner found positions."""
    seen = Counter()
    for name, data in bodies:
        with monkeypatch.context() as bare:
            bare.setattr(exact_draw, "NATIVE", False)
            expected = outcome(decode_packed, data)
        assert outcome(decode_packed, data) == expected, (name, data)
        assert outcome(decode_metered, data) == expected, (name, data)
        if exact_draw.core.split_body(data)[2]:
            seen[expected[0]["reason"] or "honest"] += 1
    return seen


def test_vectors_and_fixtures(monkeypatch):
    bodies = [(path.name, path.read_bytes()) for path in fuzzing.FIXTURES]
    assert compare(bodies, monkeypatch).total() == len(bodies)
    bodies = [
        (name, body if isinstance(body, bytes) else json.dumps(body).encode())
        for name, body, *_ in DOCUMENTS
    ]
    assert compare(bodies, monkeypatch).total() > len(bodies) / 2


def test_damaged_documents(monkeypatch):
    seen = compare(fuzzing.documents(seed=12, count=1000), monkeypatch)
    assert min(seen["honest"], seen["refused"], seen["replay_mismatch"]) > 10


def test_damaged_positions(monkeypatch):
    seen = compare(fuzzing.damaged_positions(seed=12, count=1500), monkeypatch)
    assert min(seen["honest"], seen["replay_mismatch"], seen["malformed_evidence"]) > 10


def test_a_body_cut_anywhere(monkeypatch):
    data = json.dumps(honest_body([{"7": "-0.25", "10": "-1e0"}], top_p=0.9)).encode()
    cuts = ((size, data[:size]) for size in range(len(data) + 1))
    assert compare(cuts, monkeypatch)["honest"] == 1


def test_draws_over_the_whole_grammar(monkeypatch):
    rng, statuses = random.Random(0), Counter()
    for name, logprobs, rule in fuzzing.positions(600):
        listed = {key[:7]: value for key, value in logprobs.items()}
        positions = [Position(rng.choice(list(listed)), listed)]
        arguments = rule, rng.choice(CONTRACTS), "seed"
        drawn = draw_natively(pack_positions(positions), *arguments)
        statuses[status := drawn and int(drawn.statuses[0])] += 1
        if status:
            with monkeypatch.context() as bare:
                bare.setattr(exact_draw, "NATIVE", False)
                expected = lay_out_draws(positions, *arguments)
            assert as_bits(drawn.draws) == as_bits(expected), name
    assert min(statuses[status] for status in PositionStatus) > 20


@pytest.mark.parametrize("count", [1, 255, 256, 257])
def test_the_longest_listing(count, monkeypatch):
    listed = {str(9_999_999 - i): "-1." + "0" * 28 + "1" for i in range(count)}
    body = edited(PLAIN, {f"{ARTIFACT}.positions.0.logprobs": listed})
    seen = compare([(count, json.dumps(body).encode())], monkeypatch)
    assert seen.total() == (count <= 256)


def test_only_the_artifact_is_packed():
    body = {**PLAIN, "request": {**PLAIN["request"], **PLAIN}, "other": [PLAIN]}
    decoded = decode_packed(json.dumps(body).encode())
    (choice,) = decoded.pop("response")["choices"]
    assert isinstance(choice["artifact"]["positions"], PackedPositions)
    assert json.dumps({**body, **decoded}) == json.dumps(body)


@pytest.mark.parametrize("decode", [decode_packed, decode_metered])
def test_packed_positions_are_a_sequence_of_position(decode):
    body = honest_body([{"7": "-0.5", str(i): "-1.5"} for i in range(5)])
    artifact = body["response"]["choices"][0]["artifact"]
    plain = [Position(**position) for position in artifact["positions"]]
    chunks = decode(json.dumps(streamed(body, 7), indent=2).encode())["response"]
    packed = read_answer(chunks).artifact.positions
    assert isinstance(packed, PackedPositions)
    assert packed == plain == list(packed) == pickle.loads(pickle.dumps(packed))
    assert packed != plain[1:]
    assert (packed[-1], packed[3:0:-2]) == (plain[-1], plain[3:0:-2])
    assert list(packed[0].logprobs) == ["7", "0"]


def test_stage_2_gets_the_arrays_of_the_replay():
    case = read_contract_job(PLAIN)
    replayed = read_claim(case, ValidationResponse())
    artifact = replayed.artifact
    replay = artifact.positions.drawn.draws

    def lay_out(rule, seed=case.request.base_seed):
        return lay_out_draws(artifact.positions, rule, artifact.contract, seed)

    assert lay_out(replayed.rule) is replay
    assert (lay_out(replayed.rule, "other").numbers != replay.numbers).all()
    assert (lay_out(DrawRule("2.0", top_k=2)).weights != replay.weights).all()


def test_ids_of_ten_digits_are_laid_out_exactly():
    positions = [Position("9999999999", {"9999999999": "0", "4294967303": "-1"})]
    draws = lay_out_draws(positions, DrawRule("1.0"), CONTRACTS[0], "seed")
    assert draws.ids.tolist() == [[4294967303, 9999999999]]
    assert draws.tokens.tolist() == [9999999999]


@pytest.mark.parametrize("listed", [{1: "0"}, {"1": 0.0}, {"1": "\ud800"}, {}])
def test_what_is_not_plainly_a_listing_stays_a_list(listed):
    positions = [Position("1", {"1": "0"}), Position("1", listed)]
    assert pack_positions(positions) is positions


def test_the_core_trusts_no_offset():
    packed = pack_positions([Position("1", {"1": "0"})])
    for wrong in (-1, 0, 1), (2**40, 0, 1), (0, 0, 1), (1, 0, 0), (1, 0, 2**40):
        with pytest.raises(ValueError, match="no such position"):
            exact_draw.core.encode_positions(packed.text, np.array(wrong))
