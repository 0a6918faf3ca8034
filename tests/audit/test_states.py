# SPDX-License-Identifier: Apache-2.0
"""What many answers make of a provider, with models that are random logits."""

import time
from dataclasses import dataclass, field

import pytest

from tests.support.toy_models import ToyEngine, judged, toy_request
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.provider import Standing
from vllm_audit.standing.traffic_classes import TrafficClass
from vllm_verify.judging.fits import allow_for_other_splits
from vllm_verify.result import Fit, ValidationResponse

SMALLER = 1.2


@dataclass
class Watched:
    standing: Standing = field(default_factory=Standing)
    seen: set = field(default_factory=set)
    states: list = field(default_factory=list)
    given_at: float | None = None

    def send(self, engine, count, edit=lambda response: None, **fields):
        for _ in range(count):
            request = toy_request(len(self.states)) | fields
            edit(response := engine.answer(request))
            sample = AuditedAnswer(
                "acme",
                "chat/completions",
                request,
                response,
                "vllm",
                time=self.given_at,
            )
            self.standing.add(sample, judged(sample.body()), self._is_new)
            self.standing = Standing.model_validate_json(
                self.standing.model_dump_json()
            )
            self.states.append(self.standing.state)
        return self

    def _is_new(self, key):
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new

    @property
    def findings(self):
        return {remark.kind: remark for remark in self.standing.findings}


def test_ok_takes_enough_recent_tokens(monkeypatch):
    assert Standing().state == "unchecked"
    watched = Watched().send(ToyEngine(), 1, max_tokens=4)
    needed = watched.standing.tokens_needed
    assert (
        watched.states == ["unchecked"]
        and f"{needed:,} more" in watched.standing.next_step
    )
    assert watched.send(ToyEngine(sampler="v2"), 4).states[-1] == "ok"
    shown = watched.standing.as_json()
    assert (shown["tokens_needed"], shown["sampler"]) == (0, "v2")
    later = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert watched.standing.state == "unchecked"


def test_an_old_log_vouches_for_nothing_but_still_accuses():
    long_ago = time.time() - 30 * 86400
    assert set(Watched(given_at=long_ago).send(ToyEngine(), 8).states) == {"unchecked"}
    cheat = Watched(given_at=long_ago).send(ToyEngine(error=SMALLER), 8)
    assert cheat.states[-1] in ("suspect", "fraud")


@pytest.mark.parametrize(
    ("engine", "asked", "temperature"),
    [
        (ToyEngine(sampler="v1-cuda"), {}, 1),
        (ToyEngine(overrides={"temperature": 0.6}), {}, 0.6),
        (ToyEngine(overrides={"temperature": 0}), {}, 0),
        (ToyEngine(overrides={"temperature": 1}), {"temperature": 0}, 1),
        (
            ToyEngine(sampler=None, overrides={"temperature": 1}, logprobs="own"),
            {"temperature": 0},
            1,
        ),
        (
            ToyEngine(sampler=None, overrides={"temperature": 0.8}, logprobs="own"),
            {},
            0.8,
        ),
        (ToyEngine(sampler=None, overrides={"top_k": 50}), {"temperature": 1}, None),
    ],
)
def test_an_honest_habit_ends_as_ok(engine, asked, temperature):
    watched = Watched().send(engine, 20, max_tokens=128, **asked)
    assert watched.states[-1] == "ok" and "fraud" not in watched.states
    finding = watched.findings.get("temperature")
    assert (finding and finding.size) == pytest.approx(temperature, abs=0.11)


@pytest.mark.parametrize(
    ("engine", "state"),
    [
        (ToyEngine(SMALLER, logprobs="own"), "fraud"),
        (ToyEngine(SMALLER, logprobs="forged"), "suspect"),
        (ToyEngine(SMALLER), "suspect"),
        (ToyEngine(1.8, sampler=None), "suspect"),
        (ToyEngine(SMALLER, sampler=None), "unchecked"),
        (ToyEngine(0.8, sampler=None, overrides={"temperature": 0.2}), "unchecked"),
    ],
)
def test_a_smaller_model_is_never_ok(engine, state):
    states = Watched().send(engine, 12, max_tokens=128).states
    assert "ok" not in states and states[-1] == state


def test_honest_answers_bank_nothing_for_a_later_swap():
    watched = Watched().send(ToyEngine(logprobs="own"), 20)
    assert watched.states[-1] == "ok"
    assert (
        watched.send(ToyEngine(SMALLER, logprobs="forged"), 3).states[-1] == "suspect"
    )


def test_one_kind_of_traffic_does_not_vouch_for_another():
    watched = Watched().send(ToyEngine(), 4)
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
    watched = Watched().send(ToyEngine(), 12, seed=7, max_tokens=16)
    assert (watched.states[0], watched.states[-1]) == ("unchecked", "ok")
    cheat = Watched().send(
        ToyEngine(SMALLER, logprobs="own"), 12, seed=7, max_tokens=32
    )
    assert cheat.states[0] != "fraud" == cheat.states[-1]
    own_noise = Watched().send(ToyEngine(sampler=None), 30, seed=7, temperature=1)
    assert own_noise.standing.ledger.distance.answers == 1
    assert own_noise.states[-1] == "unchecked"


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

    watched = Watched().send(ToyEngine(), 10, edit)
    assert watched.states[-1] == state and words in watched.findings[kind].detail
    if kind == "prompt":
        assert "ok" not in watched.states and "chat template" in watched.standing.why


def test_answers_that_the_validator_cannot_judge_end_ok():
    watched = Watched().send(ToyEngine(), 4)
    sample = AuditedAnswer("acme", "chat/completions", toy_request(0), {}, "vllm")
    result = ValidationResponse(reason="limit_exceeded", fault="validator")
    for _ in range(3):
        watched.standing.add(sample, result, lambda _: True)
    assert (watched.states[-1], watched.standing.state) == ("ok", "unchecked")
    assert "limit_exceeded" in watched.standing.next_step


def test_text_that_was_split_another_way_casts_no_doubt():
    track, doubts = TrafficClass(model="m", path="text", sampling="stated"), set()
    for against in (-2, -2, 11, 14, -2, -2, 9, -2, -2):
        evidence = {"v2": against, "ignores_seed": 2}
        support = {name: -value for name, value in evidence.items()}
        fit = Fit(
            tokens=48,
            log10_evidence=evidence,
            log10_support=support,
            temperature=1,
            log_likelihoods=[],
        )
        allow_for_other_splits(fit)
        track.add(fit.log10_evidence, 48, fit)
        doubts.add(track.doubt)
    assert doubts == {None} and track.borne_out == "v2"


def test_plain_chat_does_not_vouch_for_requests_with_tools():
    tools = [{"type": "function", "function": {"name": "save"}}]
    standing = Standing()

    def add(number, doubtful=0, **fields):
        request = toy_request(number)
        result = judged({"request": request, "response": ToyEngine().answer(request)})
        result.distance.fit.doubtful_tokens = doubtful
        sample = AuditedAnswer("acme", "chat/completions", request | fields, {}, "vllm")
        standing.add(sample, result, lambda key: True)

    for number in range(5):
        add(number)
    assert (standing.state, standing.tokens) == ("ok", 320)
    for number in range(5, 10):
        add(number, tools=tools)
    assert [track.has_tools for track in standing.tracks] == [False, True]
    for number in range(10, 15):
        add(number, doubtful=64, tools=tools)
    assert (standing.state, standing.tokens) == ("unchecked", 640)
    assert "tool calls could not be rebuilt" in standing.why
