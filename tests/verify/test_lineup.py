# SPDX-License-Identifier: Apache-2.0
"""A lineup names the substitute, and no honest executor, on the toy models."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.support.toy_models import ToyEngine, ToyReference, toy_request
from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.trust import apply_trust
from vllm_verify.judging.judge import Judge
from vllm_verify.judging.self_checking import SelfCheckingJudge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.model_comparison import by_tokens
from vllm_verify.verdicts import BadRequest, CheckFailed, Reason

ERROR, NOISE = 0.8, 0.3
REAL = ToyReference(noise=(NOISE, 1))
INT4 = ToyReference(error=ERROR, noise=(NOISE, 2))
HONEST = ToyEngine(0, noise=(NOISE, 3))
CHEAT = replace(HONEST, error=ERROR)


class Down(ToyReference):
    async def render(self, case, request):
        raise CheckFailed(Reason.REFERENCE_FAILED, "The reference is busy.")


def judge_of(reference=REAL, suspect=INT4, kind=Judge):
    return kind(reference, PRODUCTION, [SuspectModel("int4", suspect)])


def results_of(engine, count, judge=None, draw="vllm", request=toy_request, **fields):
    judge = judge or judge_of()

    async def run():
        requests = [request(n, **{"temperature": 0.8} | fields) for n in range(count)]
        bodies = ({"request": r, "response": engine.answer(r)} for r in requests)
        options = {"draw": draw, "per_position": True}
        return [await judge.validate(body | options) for body in bodies]

    return asyncio.run(run())


def ledger_of(results):
    ledger, seen = Ledger(), set()
    for result in results:
        ledger.add(result, is_first=lambda key: not (key in seen or seen.add(key)))
    return Ledger.model_validate_json(ledger.model_dump_json())


def evidence(results, bet):
    passages = (p for result in results for p in result.lineup[0].passages)
    return sum(passage.log10_evidence.get(bet, 0) for passage in passages)


def test_tokens_alone_name_what_the_policy_lets_pass():
    results = results_of(replace(CHEAT, sampler=None), 24, draw="any")
    ledger = ledger_of(results)
    assert ledger.resembles == "int4"
    assert ledger.state is State.SUSPECT  # It has no control.
    assert results[0].model_dump()["lineup"][0].keys() >= {"name", "log10_evidence"}


def test_a_seed_and_logprobs_each_add_power():
    results = results_of(replace(CHEAT, logprobs="own"), 8)
    by_bet = [evidence(results, bet) for bet in ("tokens", "seed", "logprobs")]
    assert 0 < by_bet[0] < by_bet[1] < by_bet[2]
    assert (results[0].verdict, results[0].reason) == (
        "inconclusive",
        "distance_suspect",
    )


def test_a_bet_that_the_answer_itself_calls_off_can_only_lose():
    results = results_of(replace(CHEAT, sampler=None), 8)
    assert all(evidence([each], "seed") <= 0 for each in results)
    assert evidence(results, "seed") < 0

    honest, cheat = (results_of(engine, 4) for engine in (HONEST, CHEAT))
    for result in honest + cheat:
        result.lineup[0].control, result.lineup[0].counts = "sound", False
    totals = [ledger_of(r).lineup["int4"].log10_controlled for r in (honest, cheat)]
    assert totals[0] < totals[1] <= 0


def test_forged_logprobs_cancel_nothing():
    plain, forged = (
        ledger_of(results_of(replace(CHEAT, logprobs=kind), 16)).lineup["int4"]
        for kind in (None, "forged")
    )
    assert forged.is_named and not forged.is_ruled_out
    assert forged.log10_total == pytest.approx(plain.log10_total, abs=0.01)


@pytest.mark.parametrize(
    ("habit", "asked"),
    [
        ({"logprobs": "own"}, {}),
        ({"sampler": None}, {"temperature": 2}),
        ({"overrides": {"temperature": 1.5}}, {}),
        ({"overrides": {"top_k": 3}}, {}),
        ({"overrides": {"presence_penalty": 1.5}}, {}),
        ({"noise": (2 * NOISE, 3)}, {"temperature": 0}),
        ({}, {"frequency_penalty": 1, "logit_bias": {"7": 9}, "top_p": 0.8}),
    ],
)
def test_an_honest_executor_rules_the_suspect_out(habit, asked):
    ledger = ledger_of(results_of(replace(HONEST, **habit), 20, **asked))
    assert ledger.lineup["int4"].is_ruled_out


def test_a_repeated_prompt_counts_once():
    def same(number, **fields):
        return toy_request(0, **fields) | {"seed": number}

    results = results_of(CHEAT, 60, request=same, max_tokens=24)
    assert evidence(results, "seed") > 10
    assert ledger_of(results).lineup["int4"].alarms["seed"].answers == 1


def test_all_bets_share_one_bound():
    ledger, results = Ledger(), results_of(HONEST, 3)
    for count, result in enumerate(results, 1):
        entry = result.lineup[0].model_copy(update={"passages": []})
        result.lineup = [
            entry.model_copy(update={"name": str(n)}) for n in range(count)
        ]
        result.distance.log10_evidence_as_drawn = 0
        ledger.add(result)
        stakes = [10**each.log10_total for each in ledger.lineup.values()]
        assert len(stakes) == count
        assert 0.9 < sum(stakes) + 10**ledger.distance.log10_total <= 1 + 1e-9
    assert Alarm.model_validate({"answers": 3}).stake == 1


def test_a_sound_control_convicts():
    judge = judge_of(ToyReference(noise=(NOISE, 1)), kind=SelfCheckingJudge)
    results = results_of(CHEAT, 16, judge)
    assert {each.lineup[0].control for each in results} == {"sound"}
    assert ledger_of(results).lineup_convicts
    assert ledger_of(results).state is State.FRAUD


def test_a_noisy_reference_fails_its_control():
    noisy = ToyReference(noise=(1.3, 1))
    assert ledger_of(results_of(HONEST, 24, judge_of(noisy))).resembles == "int4"
    results = results_of(HONEST, 24, judge_of(noisy, kind=SelfCheckingJudge))
    assert "too noisy" in results[0].lineup[0].problem
    assert {each.lineup[0].log10_evidence for each in results} == {0}
    likeness = ledger_of(results).lineup["int4"]
    assert not (likeness.is_doubtful or likeness.is_ruled_out)


def test_hardware_alone_convicts_nobody():
    """The suspect is the same model, on the executor's kind of machine."""
    twin = ToyReference(noise=HONEST.noise)
    judge = judge_of(ToyReference(noise=(0.05, 1)), twin, SelfCheckingJudge)
    results = results_of(replace(HONEST, logprobs="own"), 4, judge)
    assert results[0].lineup[0].control == "sound"
    ledger = ledger_of(results)
    assert ledger.resembles == "int4" and ledger.state is not State.FRAUD


@pytest.mark.parametrize(
    ("reference", "state", "resembles"),
    [(REAL, State.FRAUD, "int4"), (ToyReference(noise=(1.3, 1)), None, None)],
)
def test_a_trusted_executor_is_a_control(reference, state, resembles):
    trusted = ledger_of(results_of(HONEST, 16, judge_of(reference)))
    results = results_of(CHEAT, 16, judge_of(reference))
    for result in results:
        apply_trust(result, [trusted], is_trusted=False)
    ledger = ledger_of(results)
    assert (ledger.lineup_convicts, ledger.resembles) == (bool(state), resembles)


def test_a_suspect_that_is_down_holds_up_no_verdict():
    (result,) = results_of(HONEST, 1, judge_of(suspect=Down()))
    assert result.verdict == "honest"
    assert result.lineup[0].problem == "Its server is busy."


def recorded(engine, number, **changes):
    response = engine.answer(request := toy_request(number, temperature=0.8))
    body = {"request": request, "response": response}
    body |= {"reference": REAL.replay(request, response)}
    return body | {"suspects": {"int4": INT4.replay(request, response)}} | changes


def validate(body):
    return asyncio.run(Judge(None, PRODUCTION).validate(body))


def test_recorded_replays_give_what_servers_do():
    (served,) = results_of(CHEAT, 1)[0].lineup
    (own,) = validate(recorded(CHEAT, 0)).lineup
    assert own.log10_evidence == pytest.approx(served.log10_evidence, abs=0.05)


@pytest.mark.parametrize(
    ("suspects", "cause"),
    [
        ([1], "`suspects` must map"),
        ({"": []}, "`suspects` must map"),
        ({"a": 3}, "The suspect `a` is refused. It is not a recorded replay"),
        (recorded(CHEAT, 1)["suspects"], "not a replay of this answer's tokens"),
    ],
)
def test_a_bad_recording_is_the_callers_mistake(suspects, cause):
    with pytest.raises(BadRequest, match=cause):
        validate(recorded(CHEAT, 0, suspects=suspects))


@pytest.mark.parametrize("error", [0.1, 0.3, 0.8])
def test_the_size_of_an_error_is_found_from_either_source(error):
    engine = ToyEngine(error, logprobs="own")
    results = results_of(engine, 16, Judge(ToyReference(), PRODUCTION))
    meters = ledger_of(results).models[""].meters
    for source in "seed", "logprobs":
        size = meters[source].estimate
        assert size.low < error * 2**0.5 < size.high
        assert size.estimate == pytest.approx(error * 2**0.5, rel=1 / 3, abs=0.1)


@np.errstate(all="ignore")
def test_markup_with_no_entry_left_does_not_spoil_the_tokens_after_it():
    def lists(logprobs):
        rows = np.array([[0.0, -40.0], logprobs, logprobs])
        own = Lists.of_raw(np.tile([5, 6], (3, 1)), rows, rows[:, 0])
        return own.without(np.tile(is_markup[:, None], 2))

    is_markup = np.array([True, False, False])
    pair = lists(np.log([0.2, 0.8])), lists(np.log([0.8, 0.2]))
    first, *others = by_tokens(pair, is_markup)
    assert first == 0 and all(score > 0.5 for score in others)
