# SPDX-License-Identifier: Apache-2.0
"""The noise model, its bets and policy files, on made-up logits."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from tests.support.cheats import executors
from tests.support.cheats.executors import Scene, as_drawn
from tests.support.cheats.models import Job
from tests.support.cheats.noise import RECORDED_NATS, with_noise
from tests.support.evidence import running_evidence
from tests.support.traffic import COMMON_SAMPLING, SAMPLING_GRID
from vllm_verify.evidence.betting import judge
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION, load_policy
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.fitting import fit_noise, policy_for
from vllm_verify.policies.power import tokens_to_convict_a_swap
from vllm_verify.result import PositionScores
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.scores.errors import ErrorRange

BFLOAT16_NATS = 0.08
SWAP_NATS = 1.6
STORED = Path(__file__).parent / "fixtures" / "policy" / "format-2.json"
FORMAT_1 = STORED.with_name("format-1.json")


def scene(fields, nats, length=256, seed=0):
    """From near-certain positions to flat ones."""
    rng = np.random.default_rng(seed)
    spread = rng.uniform(2, 7, (length, 1))
    logits = torch.from_numpy(spread * rng.standard_normal((length, 400))).float()
    job = Job({"inference_id": "a", "seed": seed, **fields})
    return Scene(job, *with_noise(logits, logits, nats, rng))


def scores(fields, nats, **options):
    return as_drawn(scene(fields, nats, **options)).scores


def joined(*answers):
    return ScoreArrays(*map(np.concatenate, zip(*answers, strict=True)))


@pytest.mark.parametrize("fields", SAMPLING_GRID, ids=str)
def test_one_policy_is_right_at_every_setting(fields):
    assert judge(scores(fields, 0), DEFAULT).verdict == "honest"
    assert judge(scores(fields, BFLOAT16_NATS), DEFAULT).verdict == "honest"
    assert judge(scores(fields, SWAP_NATS), DEFAULT).verdict == "fraud"
    assert judge(scores(fields, RECORDED_NATS), PRODUCTION).verdict == "honest"


@pytest.mark.parametrize("fields", COMMON_SAMPLING, ids=str)
@pytest.mark.parametrize(
    ("policy", "nats"), [(DEFAULT, BFLOAT16_NATS), (PRODUCTION, 1.25 * RECORDED_NATS)]
)
def test_no_gambler_gains_on_a_long_honest_answer(fields, policy, nats):
    answer = scores(fields, nats, length=2048, seed=1)
    assert policy.log_gains(answer).sum(axis=1).max() <= 0
    assert running_evidence(answer, policy).max() < 3


@pytest.mark.parametrize("fields", COMMON_SAMPLING, ids=str)
def test_two_validators_that_only_round_differently_find_the_same_errors(fields):
    first = scene(fields, RECORDED_NATS)
    # The same distribution, as no logprob depends on what is added to every logit.
    second = Scene(first.job, first.own, first.real + 3.3)
    one, other = as_drawn(first).scores, as_drawn(second).scores
    for name in "least_error", "most_error", "centring_error":
        assert getattr(one, name) == pytest.approx(getattr(other, name), abs=0.01)


@pytest.mark.parametrize("policy", [DEFAULT, PRODUCTION], ids=lambda p: p.name)
def test_every_bet_is_fair_under_the_policys_own_noise(policy):
    """The bound rests on this: over all that could happen, wealth averages 1."""
    edges = np.array([-50, *policy.noise.nats * np.linspace(-9, 9, 12), 50])
    first, second = np.indices((len(edges) - 1,) * 2).reshape(2, -1)
    log_terms = []
    for cells in np.column_stack([first, second]):
        errors = ErrorRange(edges[cells], edges[cells + 1], np.array([0.2, -0.1]))
        chance = policy.noise.log_chances(errors, np.ones(1)).sum()
        log_terms.append(chance + policy.log_gains_on("draws", errors).sum(axis=1))
    assert np.exp(logsumexp(log_terms, axis=0)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("policy", "nats"), [(DEFAULT, 0), (PRODUCTION, RECORDED_NATS)]
)
def test_real_logprobs_do_not_hide_another_seed(policy, nats):
    trial = executors.other_seed(scene({"temperature": 1.0, "top_k": 20}, nats))
    judgement = judge(trial.scores, policy)
    assert judgement.verdict == "fraud"
    assert judgement.leading_score != "logprobs"


def test_no_one_position_convicts_but_an_impossible_one_withholds_honest():
    answer = scores({"temperature": 0}, 0, length=64)
    answer.least_error[5] = answer.most_error[5] = 50
    for policy in DEFAULT, PRODUCTION:
        assert judge(answer, policy).verdict == "inconclusive"


def test_quiet_positions_neither_undo_a_fraud_nor_hide_a_bad_ending():
    fields = {"temperature": 0.7, "top_k": 20}
    bad, quiet = scores(fields, SWAP_NATS, length=48), scores(fields, 0, length=1024)
    first = judge(joined(bad, quiet), DEFAULT)
    assert (first.verdict, first.log10_evidence) == ("fraud", pytest.approx(6))
    assert judge(joined(quiet, bad), DEFAULT).verdict == "inconclusive"


def test_a_report_is_judged_as_its_arrays_are():
    answer = scores({"temperature": 1.0}, 0.4)
    stored = PositionScores.model_validate_json(answer.report([]).model_dump_json())
    assert judge(stored, DEFAULT) == judge(answer, DEFAULT)


@pytest.mark.parametrize("nats", [0.05, 0.8])
def test_a_fit_finds_the_noise_and_its_policy_accepts_more_of_it(nats):
    answers = [scores(f, nats, seed=n) for n, f in enumerate(COMMON_SAMPLING * 2)]
    noise = fit_noise([answer.logprob_error for answer in answers[:6]])
    assert noise.rms == pytest.approx(nats, rel=0.25)
    policy = policy_for(noise)
    assert {judge(answer, policy).verdict for answer in answers[6:]} == {"honest"}
    assert judge(scores({"temperature": 1.0}, 4 * nats), policy).verdict == "fraud"


def test_quiet_nodes_do_not_lower_what_a_noisy_one_is_granted():
    rng = np.random.default_rng(0)
    errors = [np.abs(rng.normal(0, s, 128)) for s in [0.01] * 40 + [0.5] * 8]
    assert fit_noise(errors).rms == pytest.approx(0.5, rel=0.2)


def test_the_forecast_is_near_what_a_swap_takes():
    fields = {"temperature": 1.0}
    honest = scores(fields, 0.3, length=1024)
    noise = fit_noise([honest.logprob_error])
    policy = policy_for(noise)
    forecast = tokens_to_convict_a_swap(policy, noise, honest.uncertainty)
    swapped = scene(fields, math.hypot(0.3, SWAP_NATS), length=1024)
    evidence = judge(swapped.forged(swapped.tokens()).scores, policy).log10_evidence
    assert 0.5 < forecast / (6 * 1024 / evidence) < 2


def test_a_stored_policy_opens_whole(tmp_path):
    load_policy(str(STORED)).save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == STORED.read_text()


def test_format_1_keeps_its_name_and_its_bounds(tmp_path):
    policy, fields = load_policy(str(FORMAT_1)), json.loads(FORMAT_1.read_text())
    assert (policy.format, policy.name) == (2, "format-1")
    assert policy.allows_precision(4, own_bits=16)
    policy.save(tmp_path / "copy.json")
    assert load_policy(str(tmp_path / "copy.json")) == policy

    del fields["format"]
    assert read_choice(fields) == policy
    own = read_choice(fields | {"false_fraud_bound": 1e-9, "suspect_odds": 50})
    assert (own.false_fraud_bound, own.suspect_odds) == (1e-9, 50)


@pytest.mark.parametrize("fields", COMMON_SAMPLING, ids=str)
def test_format_1_clears_honest_noise_and_convicts_another_seed(fields):
    policy = load_policy(str(FORMAT_1))
    for nats in 0, BFLOAT16_NATS, RECORDED_NATS:
        assert judge(scores(fields, nats), policy).verdict == "honest"
    if fields.get("temperature") != 0:
        cheat = executors.other_seed(scene(fields, 0, length=1024))
        assert judge(cheat.scores, policy).verdict == "fraud"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"nats":1.08', '"nats":0', "noise.nats"),
        ('"on":"tail"', '"on":"tale"', "bets.2.on"),
        ('"format":2', '"format":3', "format.*1 or 2"),
        ('"format":2', '"format":1', "precision_bits.*not permitted"),
        ('"format":2,', "", "precision_bits.*not permitted"),
        ("}]}", "", "Invalid JSON"),
    ],
)
def test_a_bad_policy_names_the_cause(tmp_path, old, new, cause):
    path = tmp_path / "policy.json"
    path.write_text(PRODUCTION.model_dump_json().replace(old, new))
    with pytest.raises(ValueError, match=f"(?s)policy.json.*{cause}"):
        load_policy(str(path))
