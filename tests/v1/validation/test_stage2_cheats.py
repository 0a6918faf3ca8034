# SPDX-License-Identifier: Apache-2.0
"""Quick versions of the cheat benchmark, against the real endpoint.

The server's model plays the real one, and a 3-bit copy of it the cheap one.
"""

import pytest

from tests.support.answers import outcome
from tests.support.cheats import executors
from tests.support.cheats.executors import forged, make_jobs
from tests.support.cheats.forgeries import as_response
from tests.support.cheats.models import Model
from tests.support.servers import SMALL_MODEL
from vllm.entrypoints.openai.validation_sampling import STAGE2_MAE_FRAUD_THRESHOLD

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
    jobs = make_jobs("quick", 3, (TOP_K, UNFILTERED, GREEDY), LENGTH)
    trials = executors.other_model("cheap", Model(SMALL_MODEL, 3), real, jobs, True)
    return {(t.executor, t.job.request["temperature"]): t for t in trials}


def validate(server, trial):
    result = server.validate(trial.job.request, as_response(trial.job, trial.positions))
    assert result["replay"]["verdict"] != "fraud"
    assert result["text_checked"]
    return result


def test_its_own_logprobs(server, cheap):
    result = validate(server, cheap["cheap", 0.7])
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
        ("best forgery", 0.7, "support_error"),
    ],
)
def test_real_logprobs_for_a_cheap_text(server, cheap, forgery, temperature, score):
    result = validate(server, cheap[f"cheap, {forgery}", temperature])
    assert outcome(result) == FRAUD
    assert result["distance"][score] > 0.02
    if forgery != "one edited":  # Every logprob is then real, so MAE sees nothing.
        assert result["distance"]["mae"] < STAGE2_MAE_FRAUD_THRESHOLD


def test_another_inferences_answer(server, real):
    (trial,) = executors.other_inference(real, make_jobs("q", 1, (TOP_K,), LENGTH))
    result = validate(server, trial)
    assert outcome(result) == FRAUD
    assert result["distance"]["draw_gap"] > 0.05


def test_a_chosen_tail_token(server, real):
    jobs = make_jobs("q", 1, ({"temperature": 1.8},), LENGTH)
    result = validate(server, next(executors.chosen_tail(real, jobs)))
    assert outcome(result) == FRAUD
    assert "`tail_gap`" in result["detail"]


def test_an_early_end_is_not_honest_though_the_whole_answer_is(server, real):
    (job,) = make_jobs("q", 1, (TOP_K,), 16)
    (text,) = real.generate([job], 16)
    assert validate(server, forged("honest", job, text))["verdict"] == "honest"
    result = validate(server, executors.early_end(job, text))
    assert outcome(result) == ("inconclusive", "distance_suspect", "unknown")
