# SPDX-License-Identifier: Apache-2.0
"""The ledger keeps its false-alarm bound, and catches a cheat whatever came before."""

import itertools
import math
import random

import pytest

from tests.support.saved_answers import made_up_record, made_up_result
from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.pool import Pool
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

HONEST = ValidationResponse(verdict="honest")


def ending_in(reason, log10_evidence=None):
    fields = {}
    if log10_evidence is not None:
        fields = made_up_result(made_up_record("a"), log10_evidence)
    outcome = {"verdict": reason.verdict, "reason": reason, "fault": reason.fault}
    return ValidationResponse.model_validate(fields | outcome)


MISSING = ending_in(Reason.MISSING_EVIDENCE)


def after(history, seed=0):
    rng, ledger = random.Random(seed), Ledger()
    for _ in range(history):
        ledger.add_evidence(rng.uniform(-30, -1))
    return ledger


def delay(ledger, values):
    for count, value in enumerate(itertools.islice(values, 5000), 1):
        ledger.add_evidence(value)
        if ledger.state is State.FRAUD:
            return count
    return math.inf


def test_a_fair_game_keeps_the_expected_total_at_exactly_one():
    """Ville's inequality needs only this. It fails if any weights sum above 1."""
    expected = 0
    for wins in itertools.product([False, True], repeat=8):
        alarm = Alarm()
        for win in wins:
            alarm.add(math.log10(4.6 if win else 0.1), 6)
        chance = math.prod(0.2 if win else 0.8 for win in wins)
        expected += chance * 10**alarm.log10_total
    assert expected == pytest.approx(1, rel=1e-12)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.gauss(-0.125, 0.5) / math.log(10),
        lambda rng: rng.gauss(-2, 2) / math.log(10),
        lambda rng: 2 if rng.random() < 0.01 else -math.inf,
    ],
    ids=["steady", "wild", "lottery"],
)
def test_false_alarms_stay_within_the_bound_at_the_edge_of_honesty(draw):
    """Each e-value has an expectation of exactly 1."""
    rng, bound, lives = random.Random(1), 0.2, 300
    named = 0
    for _ in range(lives):
        ledger = Ledger(false_fraud_bound=bound)
        named += delay(ledger, (draw(rng) for _ in range(200))) < math.inf
    assert 0 < named <= bound * lives


def test_the_allowed_share_is_flagged_within_the_bound():
    rng, bound, lives = random.Random(2), 0.2, 300
    flagged = 0
    for _ in range(lives):
        ledger = Ledger(false_fraud_bound=bound, allowed_unverifiable=0.1)
        for _ in range(200):
            ledger.add(MISSING if rng.random() < 0.1 else HONEST)
        flagged += ledger.unverifiable.raised_at is not None
    assert 0 < flagged <= bound * lives


@pytest.mark.parametrize(
    ("history", "evidence", "answers"),
    [(0, 4, 2), (1000, 12, 1), (1000, 6, 2), (1000, 3.6, 3), (1000, 2, 6)],
)
def test_delay_after_an_honest_history(history, evidence, answers):
    assert delay(after(history), itertools.repeat(evidence)) == answers


def test_how_honest_the_history_looked_buys_nothing():
    ledger, pool = Ledger(), Pool()
    for _ in range(1000):
        ledger.add_evidence(-1000)
        pool.add(-1000)
    assert delay(ledger, itertools.repeat(6)) == 2
    assert not pool.extend([6] * 100).is_fraud


@pytest.mark.parametrize(
    ("one_in", "evidence", "cheats"), [(10, 6, 3), (10, 2, 18), (100, 5, 5)]
)
def test_honest_answers_in_between_do_not_hide_a_cheat(one_in, evidence, cheats):
    values = itertools.cycle([*[-30] * (one_in - 1), evidence])
    assert delay(after(1000), values) <= cheats * one_in


def test_fraud_is_final():
    ledger = after(10)
    ledger.add_evidence(40)
    for _ in range(2000):
        ledger.add_evidence(-30)
    assert (ledger.state, ledger.distance.raised_at) == (State.FRAUD, 11)


@pytest.mark.parametrize("reason", Reason)
def test_what_a_run_of_each_reason_makes_of_an_executor(reason):
    ledger = Ledger()
    for _ in range(50):
        ledger.add(ending_in(reason))
    if reason.verdict == "fraud" and reason is not Reason.DISTANCE_EXCEEDED:
        assert ledger.state is State.FRAUD
    elif reason.verdict == "fraud":
        assert (ledger.state, ledger.reasons) == (State.SUSPECT, {})
    elif reason.fault == "validator":
        assert (ledger.state, ledger.reasons) == (State.NOT_FLAGGED, {})
    else:
        assert (ledger.state, ledger.reasons) == (State.UNVERIFIABLE, {reason: 50})


def test_a_stage_2_fraud_counts_by_its_evidence():
    ledger = after(1000)
    ledger.add(ending_in(Reason.DISTANCE_EXCEEDED, 6.5))
    assert ledger.state is State.SUSPECT
    ledger.add(ending_in(Reason.DISTANCE_EXCEEDED, 6.5))
    assert ledger.state is State.FRAUD


def test_a_validator_in_trouble_does_not_raise_the_share():
    ledger, failed = Ledger(), ending_in(Reason.DISTANCE_UNAVAILABLE)
    for result in [MISSING, *[failed] * 49] * 40:
        ledger.add(result)
    assert ledger.unverifiable.raised_at is None


def test_unverifiable_needs_no_clean_start_and_passes_after_an_outage():
    ledger = Ledger()
    for result in [HONEST] * 1000 + [MISSING] * 20:
        ledger.add(result)
    assert (ledger.state, ledger.unverifiable.raised_at) == (State.UNVERIFIABLE, 1009)
    for state in State.UNVERIFIABLE, State.NOT_FLAGGED:
        for _ in range(80):
            ledger.add(HONEST)
        assert ledger.state is state


def test_a_steady_excess_of_unverifiable_answers_is_flagged():
    ledger = Ledger()
    for result in [*[HONEST] * 5, MISSING] * 60:
        ledger.add(result)
    assert ledger.state is State.UNVERIFIABLE


def test_a_stored_ledger_goes_on_as_if_it_had_not_been():
    kept, stored = Ledger(), Ledger()
    for value in [-math.inf, -3, 2.5, math.inf, 1e300, 1e300, -1e300]:
        stored = Ledger.model_validate_json(stored.model_dump_json())
        for ledger in kept, stored:
            ledger.add_evidence(value)
            ledger.add(MISSING)
    assert stored == kept
    with pytest.raises(ValueError, match="not a number"):
        stored.add_evidence(math.nan)
    assert stored == kept
