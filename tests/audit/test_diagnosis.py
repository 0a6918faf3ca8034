# SPDX-License-Identifier: Apache-2.0
"""Faults of serving that take a reference, on a toy model that has a chat template."""

import asyncio
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.support import faults
from tests.support.toy_models import VOCAB_SIZE, ToyEngine, ToyReference, logprobs_of
from tests.support.watching import Watched
from vllm_verify.judging.diagnosis import MOST_EXPERIMENTS
from vllm_verify.judging.from_recording import judge_again
from vllm_verify.judging.self_checking import SelfCheckingJudge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references import Rendering
from vllm_verify.scores.lists import Lists
from vllm_verify.wire import thinking
from vllm_verify.wire.request import read_job

REAL, SMALLER = ToyEngine(sampler=None), ToyEngine(1.2, sampler=None)


def template(chat):
    """A token for each word. The switch swaps the last."""
    switch, words = thinking.switch_in(chat), []
    for turn in chat["messages"]:
        words += f"{turn['role']} {turn.get('reasoning', '')} {turn['content']}".split()
    words += ["end", "answer" if switch and not switch.is_on else "think"]
    return [1 + zlib.crc32(word.encode()) % (VOCAB_SIZE - 1) for word in words]


def answered(engine, request, prompt):
    response = engine.answer(request | {"messages": prompt})
    response["usage"]["prompt_tokens"] = len(prompt)
    return response


@dataclass(kw_only=True)
class ChatRendering(Rendering):
    model: "ChatModel"
    request: dict

    async def templated(self, chat):
        return template(chat)

    async def score(self, tokens, listed):
        self.model.scored.append(self.prompt)
        ids, top, own = self.model.along(
            self.request | {"messages": self.prompt}, tokens
        )
        if len(self.prompt) < 8:  # With no question, any token may come.
            top, own = (np.full_like(each, -np.log(VOCAB_SIZE)) for each in (top, own))
        return Lists.of_raw(ids, top, own, VOCAB_SIZE)


@dataclass
class ChatModel(ToyReference):
    experiments: bool = True
    reads_clock: bool = False
    scored: list = field(default_factory=list)

    async def answer(self, request):
        own = ToyEngine(0, None, logprobs="own")
        return answered(own, request | {"seed": 0}, template(request))

    async def render(self, job, request):
        return ChatRendering(
            prompt=(prompt := template(request)),
            prompt_length=len(prompt),
            vocabulary=None,
            vocab_size=VOCAB_SIZE,
            scores_other_prompts=self.experiments,
            reads_clock=self.reads_clock,
            model=self,
            request=request,
        )


@pytest.fixture(scope="module")
def judge():
    return SelfCheckingJudge(ChatModel(), PRODUCTION)


def watch(judge, runs, engine=REAL, edit=lambda *_: None, count=4, **fields):
    """`runs` makes the provider's prompt from the request."""
    watched = Watched(judge)
    for seed, turns in enumerate(faults.chats("toy", count)):
        request = {"messages": turns, "seed": seed, "max_tokens": 48, "temperature": 0}
        request |= fields
        response = answered(engine, request, prompt := runs(request))
        edit(request, prompt, response)
        watched.add(request, response)
    return watched


def after(rewrite):
    return lambda request: template(rewrite(request))


def cut(start, end):
    return lambda request: template(request)[:start] + template(request)[end:]


def bills_in_full(request, prompt, response):
    response["usage"]["prompt_tokens"] = len(template(request))


def shows_prompt(request, prompt, response):
    response["prompt_token_ids"] = prompt


def counts_short(request, prompt, response):
    response["usage"]["prompt_tokens"] = len(after(faults.without_system)(request))


def system_and_last(request):
    return template(request | {"messages": request["messages"][::3]})


DROPS = {
    "the system turn": after(faults.without_system),
    "the oldest turns.": after(faults.last_turn_only),
    "but not the system turn": system_and_last,
    "earlier reasoning": after(faults.without_reasoning),
}


@pytest.mark.parametrize("edit", [lambda *_: None, bills_in_full, shows_prompt])
@pytest.mark.parametrize("cause", DROPS)
def test_what_is_dropped_is_named_and_the_model_is_judged_without_it(
    judge, cause, edit
):
    watched = watch(judge, DROPS[cause], edit=edit)
    assert watched.states[-1] == "suspect" and cause in watched.standing.why
    assert {result.reason for result in watched.results} == {"prompt_differs"}
    assert not watched.standing.ledger.is_accused and watched.error.high < 0.5


@pytest.mark.parametrize(
    ("runs", "edit", "where"),
    [
        (cut(0, 3), lambda *_: None, "from the front"),
        (cut(-5, -2), lambda *_: None, "from the end"),
        (cut(16, 19), shows_prompt, "in the middle"),
    ],
)
def test_a_cut_is_named_with_its_size(judge, runs, edit, where):
    finding = watch(judge, runs, edit=edit).findings["prompt_dropped"]
    assert finding.is_real and finding.size == 3 and where in finding.detail


@pytest.mark.parametrize(("name", "value"), thinking.SPELLINGS_OFF.items())
def test_an_ignored_switch_is_named_and_not_blamed_on_precision(judge, name, value):
    watched = watch(judge, after(thinking.without_switch), **{name: value})
    assert f"It ignores `{name}`" in watched.findings["setting_ignored"].detail
    assert watched.states[-1] == "ok"
    assert {result.reason for result in watched.results} == {"setting_ignored"}


def test_a_field_that_may_ask_for_the_cut_excuses_it(judge):
    watched = watch(judge, cut(0, 3), transforms=["middle-out"])
    assert not watched.findings["prompt_dropped"].is_real


@pytest.mark.parametrize(
    ("runs", "edit"),
    [
        (template, lambda *_: None),
        (template, counts_short),
        (DROPS["the system turn"], bills_in_full),
    ],
)
def test_a_smaller_model_is_not_explained_away_and_costs_a_bounded_search(
    judge, runs, edit
):
    watch(judge, template, count=1)  # The reference measures its own noise.
    judge.reference.scored.clear()
    watched = watch(judge, runs, SMALLER, edit, reasoning_effort="none")
    assert watched.standing.ledger.is_accused
    assert not {"prompt_dropped", "setting_ignored"} & watched.findings.keys()
    assert 4 < len(judge.reference.scored) <= 4 * (2 + MOST_EXPERIMENTS)


@pytest.mark.parametrize(("edit", "each"), [(lambda *_: None, 1), (counts_short, 2)])
def test_an_honest_answer_is_scored_again_only_for_its_count(judge, edit, each):
    watch(judge, template, count=1)
    judge.reference.scored.clear()
    watched = watch(judge, template, edit=edit)
    assert watched.states[-1] == "ok" and not watched.findings
    assert len(judge.reference.scored) == 4 * each


def test_another_questions_answer_is_suspect(judge):
    watched = watch(
        judge, after(faults.other_question), edit=bills_in_full, temperature=1
    )
    assert watched.states[-1] == "suspect" and watched.findings["other_answer"].is_real


@pytest.mark.parametrize(
    ("strays", "temperature"), [(True, 0), (True, 0.7), (False, 1)]
)
def test_stray_tokens_are_found(judge, strays, temperature):
    def edit(request, prompt, response):
        logprobs = logprobs_of({"messages": prompt}, 48)
        row = 1 + logprobs[1:, 1:].min(1).argmin()
        if strays:
            response["choices"][0]["token_ids"][row] = 1 + int(
                logprobs[row, 1:].argmin()
            )

    watched = watch(judge, template, edit=edit, count=12, temperature=temperature)
    assert list(watched.findings) == ["stray_tokens"] * strays
    assert (watched.states[-1] == "suspect") == strays


def test_a_diagnosis_repeats_from_its_recording_and_adds_no_evidence(judge):
    request = {"messages": faults.chats("toy", 1)[0], "max_tokens": 48, "seed": 1}
    request["temperature"] = 0
    response = answered(REAL, request, DROPS["the system turn"](request))
    body = {"request": request, "response": response, "draw": "any"}
    result = asyncio.run(judge.validate(body | {"record": True}))
    again = asyncio.run(judge_again(read_job(body), [result.recording]))
    assert again.findings == result.findings != []
    assert again.distance.log10_evidence == result.distance.log10_evidence < 0
    plain = SelfCheckingJudge(ChatModel(experiments=False), PRODUCTION)
    assert result.distance.fit.key == asyncio.run(plain.validate(body)).distance.fit.key


@pytest.mark.parametrize("edit", [lambda *_: None, shows_prompt])
def test_a_date_in_the_template_hides_no_drop_and_is_not_taken_for_one(edit):
    def on_another_day(request):
        return [7, 8, *template(request)[1:]]

    judge = SelfCheckingJudge(ChatModel(reads_clock=True), PRODUCTION)
    watched = watch(judge, DROPS["the system turn"], edit=edit)
    assert "It drops the system turn" in watched.standing.why
    watched = watch(judge, on_another_day, edit=edit)
    assert "prompt_dropped" not in watched.findings


def test_with_no_experiment_a_short_count_needs_tokens_that_differ():
    judge = SelfCheckingJudge(ChatModel(experiments=False), PRODUCTION)
    turns = [{"role": "user", "content": " ".join(map(str, range(90)))}]

    def caches(request, prompt, response):
        response["usage"]["prompt_tokens"] = 20

    assert watch(judge, cut(0, 70), messages=turns).findings["prompt_dropped"].is_real
    assert (
        "prompt_dropped"
        not in watch(judge, template, edit=caches, messages=turns).findings
    )
