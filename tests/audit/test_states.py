# SPDX-License-Identifier: Apache-2.0
"""What many answers make of a provider, with models that are random logits."""

import time

import pytest

from tests.support.toy_models import (
    ToyEngine,
    ToyReference,
    judged,
    tokens_of,
    toy_request,
)
from tests.support.watching import Watched, default_judge
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.provider import Standing
from vllm_verify.choices import join_results
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.self_checking import SelfCheckingJudge
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

# On each logit, so a gap has 1.41 times as much.
EIGHT_BITS, FIVE_BITS, FOUR_BITS, SMALLER = 0.11, 0.375, 0.67, 1.2
GREEDY = {"temperature": 0}


def test_ok_takes_enough_recent_tokens(monkeypatch):
    assert Standing().state == "unchecked"
    watched = Watched().send(ToyEngine(), 1, max_tokens=4)
    needed = watched.standing.tokens_needed
    assert (
        watched.states == ["unchecked"]
        and f"{needed:,} more" in watched.standing.next_step
    )
    assert watched.send(ToyEngine(sampler="v2"), 8, max_tokens=128).states[-1] == "ok"
    shown = watched.standing.as_json()
    assert (shown["tokens_needed"], shown["sampler"]) == (0, "v2")
    later = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert watched.standing.state == "unchecked"


def test_an_old_log_vouches_for_nothing_but_still_accuses():
    long_ago = time.time() - 30 * 86400
    honest = Watched(given_at=long_ago).send(ToyEngine(), 8, **GREEDY)
    assert set(honest.states) == {"unchecked"}
    cheat = Watched(given_at=long_ago).send(ToyEngine(error=SMALLER), 8)
    assert cheat.states[-1] in ("suspect", "fraud")


@pytest.mark.parametrize(
    ("error", "state", "most_tokens"),
    [
        (0.05, "ok", 400),
        (EIGHT_BITS, "ok", 1000),
        (FIVE_BITS, "suspect", 1000),
        (FOUR_BITS, "suspect", 300),
        (SMALLER, "suspect", 300),
    ],
)
@pytest.mark.parametrize("logprobs", [None, "own", "forged"])
def test_greedy_answers_decide_by_the_error(error, state, most_tokens, logprobs):
    watched = Watched().send(ToyEngine(error, None, None, logprobs), 20, **GREEDY)
    assert set(watched.states) == {"unchecked", state}
    assert 64 * (watched.states.index(state) + 1) <= most_tokens
    if logprobs != "forged" or state != "ok":
        estimate, low, high = watched.error
        assert low < error * 2**0.5 < high
        assert estimate == pytest.approx(error * 2**0.5, rel=1 / 3, abs=0.05)


def test_the_sentence_says_by_how_much_and_what_could_cause_it():
    engine = ToyEngine(FOUR_BITS, logprobs="own")
    why = Watched(default_judge(0.08)).send(engine, 8, **GREEDY).standing.why
    assert "times the reference's own; 4-bit weights do this" in why


@pytest.mark.parametrize("nats", [0.4, 0.97])
def test_the_line_follows_the_references_own_noise(nats):
    honest = ToyEngine(0, noise=(nats / 2, 7), logprobs="own")
    watched = Watched(default_judge(nats)).send(honest, 30, **GREEDY)
    assert set(watched.states) == {"unchecked", "ok"} and watched.states[-1] == "ok"
    assert {result.verdict for result in watched.results} == {"honest"}
    swap = ToyEngine(2, noise=(nats / 2, 7))
    assert watched.send(swap, 10, **GREEDY).states[-1] == "suspect"


def test_eight_bits_that_were_bought_are_honest_and_four_are_not():
    fp8, int4 = ToyEngine(0.28, logprobs="own"), ToyEngine(FOUR_BITS, logprobs="own")
    assert Watched().send(fp8, 20, **GREEDY).states[-1] == "suspect"
    assert Watched(precision=8).send(fp8, 20, **GREEDY).states[-1] == "ok"
    assert Watched(precision=8).send(int4, 20, **GREEDY).states[-1] == "suspect"


@pytest.mark.parametrize("asked", [GREEDY, {"temperature": 0.7}])
def test_one_answer_that_is_past_the_line_is_not_honest(asked):
    watched = Watched().send(ToyEngine(FOUR_BITS, None, None, "own"), 8, **asked)
    assert {result.reason for result in watched.results} == {"distance_suspect"}
    assert "Its error is about" in watched.results[0].detail


@pytest.mark.parametrize("other_reason", [None, Reason.TEXT_DIFFERS])
def test_wider_lines_clear_choices_that_were_only_past_the_line(other_reason):
    """The auditor joins a validator's choices again, once it has added a lineup."""
    choices = (
        Watched().send(ToyEngine(FOUR_BITS, None, None, "own"), 2, **GREEDY).results
    )
    if other_reason:
        choices[1].conclude(other_reason, "Its text is not that of its tokens.")
    whole = join_results(ValidationResponse(), choices)
    assert whole.reason == "distance_suspect"
    hold_to_lines(whole, trusted_nats=1.0)
    assert [choice.reason for choice in choices] == [None, other_reason]
    assert whole.verdict == ("inconclusive" if other_reason else "honest")


@pytest.mark.parametrize(
    ("engine", "asked", "temperature"),
    [
        (ToyEngine(sampler="v1-cuda"), {}, 1),
        (ToyEngine(overrides={"temperature": 0.6}), {}, 0.6),
        (ToyEngine(overrides={"temperature": 0}), {}, 0),
        (ToyEngine(overrides={"temperature": 1}), {"temperature": 0.5}, 1),
        (ToyEngine(overrides={"temperature": 0.6}), {"temperature": 1}, 0.6),
        (ToyEngine(overrides={"top_p": 0.95}), {"temperature": 0.7}, None),
        (ToyEngine(0.02, None, {"temperature": 0.8}, "own"), {}, 0.8),
        (ToyEngine(sampler=None, overrides={"top_k": 50}), {"temperature": 1}, None),
    ],
)
def test_an_honest_habit_ends_as_ok(engine, asked, temperature):
    watched = Watched().send(engine, 20, max_tokens=128, **asked)
    watched.send(ToyEngine(), 6, **GREEDY)  # As spot checks would be.
    assert watched.states[-1] == "ok" and set(watched.states) == {"unchecked", "ok"}
    finding = watched.findings.get("temperature")
    assert (finding and finding.size) == pytest.approx(temperature, abs=0.11)


def test_a_draw_that_follows_the_seed_in_part_is_cleared_by_greedy_tokens():
    class Speculating(ToyEngine):
        def answer(self, request):
            own, response = (
                ToyEngine(sampler=None).answer(request),
                super().answer(request),
            )
            tokens_of(response)[::3] = tokens_of(own)[::3]
            return response

    watched = Watched().send(Speculating(), 12, max_tokens=128)
    assert watched.states[-1] == "suspect"
    assert watched.send(Speculating(), 6, **GREEDY).states[-1] == "ok"
    assert watched.send(Speculating(), 6).states[-6:] == ["ok"] * 6


def test_the_seed_counts_only_for_a_provider_that_follows_it():
    engine = ToyEngine(0.06, sampler=None, logprobs="own")
    watched = Watched().send(engine, 16, temperature=0.7)
    assert watched.error.estimate == pytest.approx(0.085, abs=0.03)
    assert watched.standing.as_json()["sampler"] is None
    assert set(watched.states) == {"unchecked"}
    assert "spot checks" in watched.standing.next_step


@pytest.mark.parametrize(
    ("engine", "state"),
    [
        (ToyEngine(SMALLER, logprobs="own"), "fraud"),
        (ToyEngine(SMALLER, logprobs="forged"), "suspect"),
        (ToyEngine(SMALLER), "suspect"),
        (ToyEngine(5, sampler=None), "fraud"),
        (ToyEngine(SMALLER, sampler=None), "unchecked"),
        (ToyEngine(SMALLER, sampler=None, logprobs="forged"), "unchecked"),
        (ToyEngine(0.8, sampler=None, overrides={"temperature": 0.2}), "unchecked"),
    ],
)
def test_a_smaller_model_is_never_ok(engine, state):
    watched = Watched().send(engine, 12, max_tokens=128, temperature=1)
    assert watched.states[-1] == state
    watched.send(engine, 4, **GREEDY)
    assert "ok" not in watched.states and watched.states[-1] in ("suspect", "fraud")
    assert "temperature" not in watched.standing.why


def test_a_promise_of_less_noise_convicts_a_smaller_model():
    watched = Watched(SelfCheckingJudge(ToyReference(), DEFAULT))
    assert watched.send(ToyEngine(SMALLER, logprobs="own"), 12).states[-1] == "fraud"


def test_a_swap_is_not_blamed_on_a_setting():
    watched = Watched().send(ToyEngine(SMALLER), 12, **GREEDY)
    assert watched.states[-1] == "suspect" and not watched.findings


def test_a_provider_that_samples_when_asked_for_greedy_is_told_so():
    engine = ToyEngine(overrides={"temperature": 1}, logprobs="own")
    watched = Watched().send(engine, 20, **GREEDY)
    assert set(watched.states) == {"unchecked", "suspect"}
    assert watched.findings["temperature"].size == pytest.approx(1, abs=0.11)


def test_honest_answers_bank_nothing_for_a_later_swap():
    watched = Watched().send(ToyEngine(logprobs="own"), 40)
    assert watched.states[-1] == "ok"
    watched.send(ToyEngine(SMALLER, logprobs="forged"), 6)
    assert "ok" not in watched.states[-4:] and watched.states[-1] == "suspect"


@pytest.mark.parametrize("error", [FOUR_BITS, SMALLER])
def test_a_swap_on_one_answer_in_four_is_not_ok_for_long(error):
    watched = Watched()
    for _ in range(10):
        watched.send(ToyEngine(), 3, **GREEDY).send(ToyEngine(error), 1, **GREEDY)
    assert set(watched.states[16:]) == {"suspect"}


@pytest.mark.parametrize("fields", [{}, {"model": "other"}])
def test_prompts_that_were_answered_honestly_do_not_vouch_for_a_swap(fields):
    watched = Watched().send(ToyEngine(), 8, **GREEDY)
    assert watched.states[-1] == "ok"
    watched.first = -8
    assert (
        "ok" not in watched.send(ToyEngine(SMALLER), 8, **GREEDY | fields).states[10:]
    )


def test_one_model_does_not_vouch_for_another():
    watched = Watched().send(ToyEngine(), 4, **GREEDY)
    cold = ToyEngine(0.8, sampler=None, overrides={"temperature": 0.2})
    assert watched.send(cold, 4, model="other").states[3::4] == ["ok", "unchecked"]


def test_a_repeated_answer_counts_once():
    question = {"messages": toy_request(0)["messages"], "temperature": 1}
    # Of the answers to this question, one that looks a little unlikely.
    engines = (ToyEngine(sampler=None, overrides={"seed": seed}) for seed in range(200))
    request = toy_request(0) | question

    def evidence(engine):
        return judged(
            {"request": request, "response": engine.answer(request)}
        ).distance.log10_evidence

    watched = Watched().send(
        next(e for e in engines if evidence(e) > 0.3), 50, **question
    )
    assert set(watched.states) == {"unchecked"}
    assert "49 answers" in watched.findings["repetition"].detail


def test_a_fixed_seed_counts_where_it_is_independent():
    watched = Watched().send(ToyEngine(), 12, seed=7)
    assert (watched.states[0], watched.states[-1]) == ("unchecked", "ok")
    cheat = Watched(SelfCheckingJudge(ToyReference(), DEFAULT)).send(
        ToyEngine(SMALLER, logprobs="own"), 12, seed=7, max_tokens=32
    )
    assert cheat.states[0] != "fraud" == cheat.states[-1]
    own_noise = Watched().send(ToyEngine(sampler=None), 30, seed=7, temperature=1)
    assert own_noise.standing.ledger.distance.answers == 1
    assert own_noise.states[-1] == "unchecked"


def test_a_bet_on_logprobs_that_is_not_placed_loses_its_stake():
    engine = ToyEngine(sampler=None, logprobs="own")
    alarm = Watched().send(engine, 30, seed=7, temperature=1).standing.ledger.distance
    assert alarm.answers == 30 and alarm.log10_total < -0.01


def test_a_held_back_end_token_is_named():
    padding = ToyEngine(sampler=None, overrides={"min_tokens": 64})
    watched = Watched().send(padding, 4, ends=True)
    assert watched.states[-1] == "suspect" and "end_token" in watched.findings
    assert (
        "suspect" not in Watched().send(ToyEngine(sampler=None), 60, ends=True).states
    )


@pytest.mark.parametrize(
    ("field_name", "extra", "kind", "state", "words"),
    [
        ("completion_tokens", 1, "billing", "ok", "2% more tokens"),
        (
            "completion_tokens",
            3,
            "billing",
            "suspect",
            "5% more tokens than it delivered",
        ),
        ("total_tokens", 99, "total", "ok", "32 tokens"),
        ("prompt_tokens", 3, "prompt", "unverifiable", "3 tokens more"),
    ],
)
def test_the_bill_is_a_finding_with_its_size(field_name, extra, kind, state, words):
    def edit(response):
        response["usage"][field_name] = response["usage"].get(field_name, 0) + extra

    watched = Watched().send(ToyEngine(), 10, edit, **GREEDY)
    assert watched.states[-1] == state and words in watched.findings[kind].detail
    if kind == "prompt":
        assert "ok" not in watched.states and "chat template" in watched.standing.why


def test_answers_that_the_validator_cannot_judge_end_ok():
    watched = Watched().send(ToyEngine(), 4, **GREEDY)
    sample = AuditedAnswer("acme", "chat/completions", toy_request(0), {}, "vllm")
    result = ValidationResponse(reason="limit_exceeded", fault="validator")
    for _ in range(3):
        watched.standing.add(sample, result, lambda _: True)
    assert (watched.states[-1], watched.standing.state) == ("ok", "unchecked")
    assert "limit_exceeded" in watched.standing.next_step


def test_calls_in_doubt_withhold_ok():
    tools = [{"type": "function", "function": {"name": "save"}}]
    standing = Standing()

    def add(number, doubtful=0, **fields):
        request = toy_request(number, **GREEDY)
        result = judged({"request": request, "response": ToyEngine().answer(request)})
        result.distance.fit.doubtful_tokens = doubtful
        sample = AuditedAnswer("acme", "chat/completions", request | fields, {}, "vllm")
        standing.add(sample, result, lambda key: True)

    for number in range(5):
        add(number)
    assert (standing.state, standing.tokens) == ("ok", 320)
    for number in range(5, 10):
        add(number, tools=tools)
    for number in range(10, 15):
        add(number, doubtful=64, tools=tools)
    assert (standing.state, standing.tokens) == ("unchecked", 640)
    assert "tool calls could not be rebuilt" in standing.why
