# SPDX-License-Identifier: Apache-2.0
"""The judge on short lists, with models that are random logits."""

import random
from functools import partial

import numpy as np
import pytest

from tests.support.toy_models import (
    ToyEngine,
    filtered,
    judged,
    logprobs_of,
    top_of,
    toy_request,
)
from tests.support.traffic import random_sampling
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.findings import of_the_wording
from vllm_verify.judging.grammars import before_markup, surely_allowed
from vllm_verify.samplers import SAMPLERS
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.margins import Margins
from vllm_verify.scores.measurements import Filters
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.message import Message, ToolCall

SMALLER = ToyEngine(error=1.2)


def ask(engine, request, width=20, **options):
    return judged(
        {"request": request, "response": engine.answer(request), **options}, width
    )


@pytest.mark.parametrize("width", [1, 5, 20])
def test_an_exact_draw_needs_no_error_whatever_the_list_hides(width):
    rng = random.Random(width)
    for number in range(60):
        sampling = random_sampling(rng)
        sampling.pop("repetition_penalty", None)
        sampling["top_k"] = max(sampling.get("top_k", 0), 0)
        request = toy_request(number, max_tokens=32, **sampling)
        result = ask(ToyEngine(error=0), request, width, sampler="v2")
        assert result.verdict == "honest", (sampling, result.detail)
        assert max(result.distance.positions.least_error) < 1e-3, sampling


@pytest.mark.parametrize(
    "filters", [Filters(0.7, 0.9), Filters(1, 0.95, 40), Filters(1.5, 1, 0, 0.1)]
)
def test_a_shorter_list_never_asks_for_a_larger_error(filters):
    rng, real = np.random.default_rng(0), logprobs_of(toy_request(0), 2000)
    noise = filters.temperature * rng.gumbel(size=real.shape)
    tokens = (real + rng.gumbel(size=real.shape)).argmax(1)
    own, processed = real[range(2000), tokens], filtered(real, vars(filters))

    def least(lists):
        ids = np.column_stack((tokens, lists.ids.clip(min=0)))
        with np.errstate(all="ignore"):
            return Margins(lists, tokens, filters).least(
                np.take_along_axis(noise, ids, 1)
            )

    whole = least(Lists.of_raw(*top_of(real, 300), own, 300)).clip(min=0)
    for lists in (
        Lists.of_raw(*top_of(real, 5), own, 300),
        Lists.of_processed(
            *top_of(processed, 5), processed[range(2000), tokens], filters, 300
        ),
    ):
        assert (least(lists) <= whole + 0.02).all()
        assert least(lists).clip(min=0).sum() > 0.25 * whole.sum()


@pytest.mark.parametrize("width", [1, 5])
def test_the_evidence_of_an_unseeded_draw_averages_at_most_one(width):
    engine, options = (
        ToyEngine(error=0, sampler=None),
        {"temperature": 1.3, "max_tokens": 2},
    )
    results = (
        ask(engine, toy_request(n, **options), width, draw="any") for n in range(400)
    )
    assert np.mean([10**r.distance.log10_evidence_as_asked for r in results]) < 1.05


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_sampler_is_found_and_a_promise_convicts(sampler):
    engine, request = ToyEngine(sampler=sampler), toy_request(1, temperature=1)
    result = ask(engine, request)
    assert (result.verdict, result.sampler) == ("honest", sampler)
    for promised in SAMPLERS:
        verdict = ask(engine, request, sampler=promised).verdict
        assert verdict == ("honest" if promised == sampler else "fraud")


def test_another_seed_falls_back_and_keeps_its_evidence():
    engine, request = ToyEngine(sampler=None), toy_request(2, temperature=1)
    assert ask(engine, request).reason == "draw_differs"
    result = ask(engine, request, fallback="any")
    assert (result.verdict, result.draw, result.sampler) == ("honest", "any", None)
    assert result.distance.log10_evidence_as_asked > 6
    assert "request.seed" in result.unchecked


@pytest.mark.parametrize("logprobs", [None, "own"])
def test_an_ignored_temperature_is_named_and_a_greedy_swap_convicted(logprobs):
    request = toy_request(3, temperature=0, max_tokens=256)
    ignoring = ToyEngine(overrides={"temperature": 1}, logprobs=logprobs)
    result = ask(ignoring, request)
    assert result.reason == "setting_ignored" and result.distance.log10_evidence < 1
    assert ask(ToyEngine(error=0.8, logprobs=logprobs), request).verdict == "fraud"


@pytest.mark.parametrize(
    "fields",
    [{"ignore_eos": True}, {"min_tokens": 256}, {"logit_bias": {"7": 9}}],
    ids=lambda fields: next(iter(fields)),
)
def test_a_setting_excuses_only_what_it_could_change(fields):
    request = toy_request(4, temperature=0, max_tokens=256, ends=True, **fields)
    for overrides in {}, {"min_tokens": 256}:  # As llama.cpp reads `ignore_eos`.
        if "logit_bias" not in fields or not overrides:
            result = ask(ToyEngine(overrides=overrides), request)
            assert (
                result.verdict == "honest"
                and f"request.{[*fields][0]}" in result.unchecked
            )
    del request["ends"]
    result = ask(ToyEngine(error=0.8, logprobs="own"), request)
    assert (result.verdict, result.distance.counts) == ("fraud", True)


def test_logprobs_convict_only_if_the_tokens_were_drawn_from_them():
    request = toy_request(5, temperature=1, max_tokens=128)
    result = ask(ToyEngine(error=1.2, logprobs="own"), request)
    assert result.verdict == "fraud" and result.distance.log10_evidence_of_logprobs > 6
    for sampler in "v2", None:
        result = ask(
            ToyEngine(sampler=sampler, logprobs="rubbish"), request, fallback="any"
        )
        assert result.reason == "distance_suspect"
        assert result.distance.log10_evidence_as_drawn < 1


def test_an_answer_of_which_nothing_can_be_judged_is_not_honest():
    request = toy_request(6, structured_outputs={"grammar": "root ::= .*"})
    assert ask(SMALLER, request).reason == "setup_differs"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampler": "v3"}, "`sampler` must be"),
        ({"sampler": "v2", "draw": "any"}, "`sampler` is for"),
        ({"fallback": "vllm"}, "`fallback` must be"),
        ({"request": toy_request(0, min_tokens="some")}, "`min_tokens`"),
    ],
)
def test_a_wrong_option_is_the_callers_mistake(body, cause):
    with pytest.raises(BadRequest, match=cause):
        judged({"request": toy_request(0), "response": {}} | body)


def test_where_a_grammar_leaves_the_model_alone():
    texts = ['{"', "a", '":', ' "', "one", " two", '",', ' "', "b"]
    rivals = [[" x", '"}']] * len(texts)
    allowed = surely_allowed({"json": {"type": "object"}}, texts, rivals)
    assert np.flatnonzero(allowed[:, 0]).tolist() == [4, 5]
    assert allowed[4].tolist() == [True, True, False]
    assert not surely_allowed({"json": '{"enum": ["one"]}'}, texts, rivals).any()
    allowed = surely_allowed(
        {"regex": "[a-z]{3}"}, ["ab", "c"], [["x", "1", "a"], ["z", "zz", "c"]]
    )
    assert allowed.tolist() == [[True, True, False, False], [True, True, False, True]]
    assert before_markup(["<think>", "so", "<tool_call>", "x"]).tolist() == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("content", "reasoning", "calls", "is_explained"),
    [
        ("It is not.", "Hm.", (), True),
        ("It is not.\nEND", "Hm.", (), True),
        ("It is.", "Hm.", (), False),
        ("It is not. Buy now.", "Hm.", (), False),
        ("It is not.", "", (), False),
        ("", "Hm.", (ToolCall("is", '{"not": "END"}'),), True),
        ("", "Hm.", (ToolCall("pay", "{}"),), False),
    ],
)
def test_what_wording_the_tokens_explain(content, reasoning, calls, is_explained):
    spelt, constraints = (
        "<think>Hm.</think>\nIt is not.\nEND!",
        Constraints(stop=["END"]),
    )
    found = list(of_the_wording(Message(content, reasoning, calls), spelt, constraints))
    assert (not found) == is_explained


def test_only_a_tag_that_is_one_token_may_be_left_out():
    compare = partial(
        of_the_wording, Message("a b", "", ()), "a <filename>b", Constraints()
    )
    assert not list(compare(["a", " ", "<filename>", "b"]))
    assert list(compare(["a", " <", "filename", ">", "b"]))
