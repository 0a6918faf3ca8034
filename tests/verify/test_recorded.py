# SPDX-License-Identifier: Apache-2.0
"""A validator's recorded replay as the reference, with no model and no server."""

import asyncio
import json
from copy import deepcopy

import numpy as np
import pytest

from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import (
    SAMPLING,
    Node,
    made_up_text,
    replay_alone,
    without,
)
from tests.support.real_answers import (
    ALL,
    FIXTURES,
    ignoring_the_seed,
    read_answers,
    real_pairs,
)
from vllm_audit.checking.local_validator import LocalValidator
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import BadRequest

QUIET = 0.39
MODES = "raw_logprobs", "processed_logprobs"


def judge(record, policy=PRODUCTION, **options):
    body = record | (options or {"sampler": "v1-cuda"})
    return asyncio.run(Judge(None, policy).validate(body))


def pair(node, seed=0, length=256):
    rng = np.random.default_rng(seed)
    return node.pair(made_up_text(rng, length), rng)


def positions(response):
    return response["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize("path", [FIXTURES, ALL], ids=["fixtures", "all"])
def test_real_answers_against_other_gpus(path):
    if not path.exists():
        pytest.skip(f"needs {path}")
    results = list(map(judge, real_pairs(read_answers(path))))
    assert len(results) == (6 if path == FIXTURES else 60)
    assert {result.verdict for result in results} == {"honest"}


@pytest.mark.parametrize("nats", [QUIET, RECORDED_NATS])
@pytest.mark.parametrize("mode", MODES)
def test_only_the_seed_tells_the_forgery(nats, mode):
    result = judge(pair(Node(nats, mode=mode)))
    assert (result.verdict, result.sampler) == ("honest", "v1-cuda")
    assert not result.text_checked
    assert {"request.prompt", "choices.message"} <= set(result.unchecked)
    forged = pair(Node(nats, follows_seed=False, mode=mode))
    assert judge(forged).verdict == "fraud"
    assert judge(forged, draw="vllm").reason == "draw_differs"


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_sampler_is_found_and_a_promise_is_kept(sampler):
    record = pair(Node(QUIET, sampler=sampler))
    assert judge(record, draw="vllm").sampler == sampler
    verdicts = {name: judge(record, sampler=name).verdict for name in SAMPLERS}
    assert verdicts == dict.fromkeys(SAMPLERS, "fraud") | {sampler: "honest"}


@pytest.mark.parametrize("threads", [159_744, 40_960, 14 * 2048, 46 * 1536])
def test_small_cards_and_rare_ones(threads):
    result = judge(pair(Node(0.05, threads=threads), length=2000), DEFAULT)
    assert (result.verdict, result.sampler) == ("honest", "v1-cuda")


SETTINGS = [
    *({"temperature": t, "top_p": 0.95} for t in (0.05, 0.3, 1.5)),
    {"temperature": 1.0},
    {"temperature": 1.0, "top_k": 2, "top_p": 0.95},
    {"temperature": 0.6, "top_p": 0.5},
    {"temperature": 0.8, "top_p": 0.99, "min_p": 0.3},
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "default", [{"top_k": 1}, {"top_p": 0.5}, {"min_p": 0.3}], ids=str
)
def test_narrow_defaults_convict_nobody(default, mode):
    for policy, nats in (PRODUCTION, RECORDED_NATS), (DEFAULT, 0.05):
        node = Node(nats, sampling={"temperature": 0.7} | default, mode=mode)
        assert (
            judge(without(pair(node, length=1000), *default), policy).verdict != "fraud"
        )


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_no_evidence_grows_on_honest_nodes(sampling, mode):
    """A node that is quieter than the policy allows is no nearer to a cheat."""
    for policy, nats in (PRODUCTION, 0), (PRODUCTION, RECORDED_NATS), (DEFAULT, 0.05):
        record = pair(Node(nats, sampling=sampling, mode=mode), length=1000)
        assert judge(record, policy).distance.log10_evidence < 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("left_out", [["top_p"], ["top_k"], list(SAMPLING)], ids=str)
def test_settings_that_are_left_to_the_model(left_out, mode):
    for policy, nats in (PRODUCTION, RECORDED_NATS), (DEFAULT, 0.05):
        record = without(pair(Node(nats, mode=mode), length=1000), *left_out)
        result = judge(record, policy)
        assert result.verdict != "fraud"
        assert mode == "raw_logprobs" or result.verdict == "honest"
    forged = without(pair(Node(QUIET, False, mode=mode), length=1000), *left_out)
    is_provable = mode == "processed_logprobs" or "temperature" not in left_out
    assert judge(forged).verdict == ("fraud" if is_provable else "inconclusive")


@pytest.mark.parametrize("temperature", [0.15, 0.3, 0.6])
def test_a_cold_default_convicts_nobody(temperature):
    node = Node(RECORDED_NATS, sampling={"temperature": temperature, "top_p": 0.8})
    record = without(pair(node, length=1000), *SAMPLING)
    assert judge(record).distance.log10_evidence < 0


@pytest.mark.parametrize("left_out", [[], list(SAMPLING)], ids=str)
def test_real_lists_convict_a_node_that_ignores_the_seed(left_out):
    answers = [a for a in read_answers(FIXTURES) if "MiniMax" in a["model"]]
    joined = answers[0] | {"positions": [p for a in answers for p in a["positions"]]}
    ledger, tokens = Ledger(), 0
    for record in ignoring_the_seed([joined], np.random.default_rng(0)):
        if (tokens := tokens + len(joined["positions"])) > 512:
            break
        ledger.add(judge(without(record, *left_out)))
    assert ledger.state == "fraud"


def test_a_replay_alone_does_not_show_the_prompt_so_only_a_promise_convicts():
    rng, off = np.random.default_rng(0), {"presence_penalty": 0, "frequency_penalty": 0}
    text = made_up_text(rng)
    other = text._replace(writer=rng.permuted(text.real, axis=1))
    record = Node(QUIET, mode="raw_logprobs").pair(other, rng)
    record["request"] |= off | {"repetition_penalty": 1}
    assert judge(record, draw="vllm").verdict == "fraud"
    alone = judge(replay_alone(record), draw="vllm")
    assert (alone.reason, alone.distance.counts) == ("prompt_differs", False)
    assert judge(replay_alone(record)).verdict == "fraud"


def test_the_auditors_validator_convicts_by_a_replay_alone():
    rng = np.random.default_rng(0)
    text = made_up_text(rng, 64)
    other = text._replace(writer=rng.permuted(text.real, axis=1))
    body = replay_alone(Node(RECORDED_NATS).pair(other, rng)) | {"sampler": "v1-cuda"}
    assert asyncio.run(LocalValidator(None, []).judge(body)).verdict == "fraud"


def test_tokens_that_the_filters_cut_convict():
    rng = np.random.default_rng(0)
    text = made_up_text(rng, 64)
    other = text._replace(writer=rng.permuted(text.real, axis=1))
    result = judge(Node(RECORDED_NATS).pair(other, rng))
    assert result.verdict == "fraud" and "filters cut" in result.detail


@pytest.mark.parametrize("follows_seed", [True, False])
def test_a_replay_may_run_past_the_answer(follows_seed):
    record = pair(Node(QUIET, follows_seed))
    expected, replayed = judge(record), positions(record["reference"])
    replayed.append(replayed[0])
    assert judge(record).distance == expected.distance
    assert judge(replay_alone(record)).verdict == expected.verdict


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampling", [SAMPLING, {"temperature": 0.5}], ids=str)
def test_a_request_that_does_not_say_the_mode(sampling, mode):
    def verdict(follows_seed):
        node = Node(0.05, follows_seed, sampling, mode)
        return judge(without(pair(node), "logprobs_mode"), DEFAULT).verdict

    assert (verdict(True), verdict(False)) == ("honest", "fraud")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [2, 3])
def test_short_lists_that_lack_the_token(mode, width):
    record = pair(Node(RECORDED_NATS, mode=mode), length=1000)
    for position in positions(record["reference"]):
        ranked = sorted(position["top_logprobs"], key=lambda entry: -entry["logprob"])
        position["top_logprobs"] = [e for e in ranked[:width] if e["logprob"] > -9999]
    assert judge(record).verdict == "honest"


def test_a_replay_with_no_rivals_vouches_for_nothing():
    record = pair(Node(QUIET, follows_seed=False))
    for position in positions(record["reference"]):
        del position["top_logprobs"][1:]
    assert judge(record).reason == "reference_failed"


def test_every_stored_form_gives_one_result():
    record = pair(Node(QUIET), length=20)
    whole, content = record["reference"], positions(record["reference"])
    chunks = [{"choices": [{"logprobs": {"content": [p]}}]} for p in content]
    chunks.append({"choices": [], "usage": whole["usage"]})
    lines = [f"data: {json.dumps(chunk)}" for chunk in chunks] + ["data: [DONE]"]
    with_own = [p | p["top_logprobs"][0] for p in content]
    prefixed = json.dumps(whole).replace('"token": "', '"token": "token_id:')
    forms = chunks, {"events": lines}, "\n\n".join(lines), content, with_own, prefixed
    expected = judge(record)
    assert expected.verdict == "honest"
    assert [judge(record | {"reference": form}) for form in forms] == [expected] * 6


def test_each_choice_has_its_own_replay_and_seed():
    first, second = (pair(Node(QUIET), seed) for seed in (0, 1))
    for side in "response", "reference":
        first[side]["choices"].append(second[side]["choices"][0] | {"index": 1})
        del first[side]["usage"]
    first["request"] |= {"n": 2, "seed": second["request"]["seed"] - 1}
    assert [choice.verdict for choice in judge(first).choices] == ["fraud", "honest"]


def changed(change):
    record = deepcopy(pair(Node(QUIET), length=8))
    change(positions(record["reference"]))
    return record


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (list.pop, "it has 7 tokens, and the answer 8"),
        (lambda p: p[3].update(token="7"), "differ at position 3"),
        (lambda p: p[0].update(token="Hello"), "written as ids"),
        (lambda p: p[0]["top_logprobs"][1].update(logprob=None), "as numbers"),
        (lambda p: p[0]["top_logprobs"][1].update(logprob=17.5), "logits"),
        (lambda p: p.append(3), "not a recorded replay"),
        (list.clear, "no `top_logprobs`"),
    ],
)
def test_a_wrong_replay_is_the_callers_mistake(change, message):
    with pytest.raises(BadRequest, match=message):
        judge(changed(change))


def test_an_executor_cannot_make_the_replay_look_wrong():
    record = pair(Node(QUIET), length=8)
    record["response"]["choices"][0]["token_ids"] = [9] * 8
    result = judge(record)
    assert (result.verdict, result.fault) == ("inconclusive", "executor")
