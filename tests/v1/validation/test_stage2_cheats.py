# SPDX-License-Identifier: Apache-2.0
"""Quick versions of the cheat benchmark, against the real endpoint.

The server's model plays the real one, and a 3-bit copy of it the cheap one.
"""

import pytest

from tests.support.answers import artifact_of, outcome
from tests.support.cheats import executors
from tests.support.cheats.executors import Scene, as_drawn, make_jobs
from tests.support.cheats.forgeries import as_response
from tests.support.cheats.models import Model
from tests.support.cheats.recording import Recording
from tests.support.servers import SMALL_MODEL
from vllm.entrypoints.openai.validation_sampling import STAGE2_MAE_FRAUD_THRESHOLD
from vllm_verify.evidence.betting import judge
from vllm_verify.policies.built_in import DEFAULT

LENGTH = 48
TOP_K, UNFILTERED, GREEDY = (
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 1.0},
    {"temperature": 0},
)
FRAUD = "fraud", "distance_exceeded", "executor"


@pytest.fixture(scope="module")
def real():
    return Model(SMALL_MODEL)


@pytest.fixture(scope="module")
def cheap(real):
    """The copy's answers, by forgery and temperature."""
    jobs = make_jobs("quick", 3, (TOP_K, UNFILTERED, GREEDY), LENGTH)
    trials = {}
    for job, text in zip(
        jobs, Model(SMALL_MODEL, 3).generate(jobs, LENGTH), strict=True
    ):
        scene = Scene(job, text.logits, real.score(job, text.tokens).logits)
        answers = {"none": as_drawn(scene), **executors.every_forgery(scene, DEFAULT)}
        trials |= {(name, job.request["temperature"]): t for name, t in answers.items()}
    return trials


def validate(server, trial, **setup):
    response = as_response(trial.job, trial.positions)
    if setup:
        own = artifact_of(server.chat(trial.job.request))["setup"]
        artifact_of(response)["setup"] = own | setup
    result = server.validate(trial.job.request, response)
    assert result["replay"]["verdict"] != "fraud"
    assert result["text_checked"]
    return result


def test_its_own_logprobs(server, cheap):
    result = validate(server, cheap["none", 0.7])
    assert outcome(result) == FRAUD
    assert result["distance"]["total_variation"] > 0.2


@pytest.mark.parametrize(
    ("forgery", "temperature", "score"),
    [
        ("one edited", 0.7, "draw_gap"),
        ("one edited", 1.0, "draw_gap"),
        ("one edited", 0, "draw_gap"),
        ("blockers dropped", 0.7, "support_error"),
        ("one token listed", 0.7, "support_error"),
        ("moved to tail", 1.0, "support_error"),
    ],
)
def test_real_logprobs_for_a_cheap_text(server, cheap, forgery, temperature, score):
    result = validate(server, cheap[forgery, temperature])
    assert outcome(result) == FRAUD
    assert result["distance"][score] > 0.02
    if forgery != "one edited":  # Every logprob is then real, so MAE sees nothing.
        assert result["distance"]["mae"] < STAGE2_MAE_FRAUD_THRESHOLD


@pytest.mark.parametrize("forgery", ["disguised as noise", "best forgery"])
def test_a_forger_who_has_read_the_policy(server, cheap, forgery):
    trial = cheap[forgery, 0.7]
    result = validate(server, trial)
    assert outcome(result) == FRAUD
    # The benchmark scores outside the engine, and must find what the endpoint finds.
    outside = judge(trial.scores, DEFAULT).log10_evidence
    assert result["distance"]["log10_evidence"] == pytest.approx(outside, abs=0.01)


def test_a_claim_to_be_quantised_buys_no_more_than_production_grants(server, cheap):
    result = validate(server, cheap["moved to tail", 1.0], precision_bits="8")
    assert outcome(result) == FRAUD
    assert result["distance"]["policy"] == "production"


def test_another_inferences_answer(server, real):
    (job,) = make_jobs("q", 1, (TOP_K,), LENGTH)
    (text,) = real.generate([job.but(inference_id="sold-before")], LENGTH)
    result = validate(server, Scene(job, text.logits, text.logits).forged(text.tokens))
    assert outcome(result) == FRAUD
    assert result["distance"]["draw_gap"] > 0.05


@pytest.mark.slow
def test_a_chosen_tail_token(server, real):
    (job,) = make_jobs("q", 1, ({"temperature": 1.8},), LENGTH)
    (text,) = real.generate([job], LENGTH, executors.choose_in_tail)
    result = validate(
        server, executors.chosen_tail(Scene(job, text.logits, text.logits))
    )
    assert outcome(result) == FRAUD
    assert "mostly from its least likely tokens" in result["detail"]


def test_an_early_end_is_not_honest_though_the_whole_answer_is(server, real):
    (job,) = make_jobs("q", 1, (TOP_K,), 16)
    (text,) = real.generate([job], 16)
    scene = Scene(job, text.logits, text.logits)
    assert validate(server, as_drawn(scene))["verdict"] == "honest"
    result = validate(
        server, executors.early_end(scene, Recording(job, text.tokens, {}))
    )
    assert outcome(result) == ("inconclusive", "distance_suspect", "unknown")
