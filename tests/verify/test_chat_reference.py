# SPDX-License-Identifier: Apache-2.0
"""A reference that only chats: how a text is followed, and which lists are refused."""

import asyncio
import json
import time

import numpy as np
import pytest

from tests.support.toy_chats import ToyChat
from vllm_verify.evidence.error_meter import ErrorMeter, likeliest
from vllm_verify.judging.from_recording import judge_again
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.chat import GreedyRendering, SavedGreedyAnswers, alignment
from vllm_verify.references.chat.baseline import Question
from vllm_verify.references.chat.greedy_answer import GreedyAnswer
from vllm_verify.references.chat.selection import best_first, worth_of
from vllm_verify.verdicts import CheckFailed
from vllm_verify.wire.request import read_job

pytestmark = pytest.mark.usefixtures("seeded_prompts")
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def greedy(*positions, gap=1.0, **fields):
    """Each position is its tokens with bars between them, the picked one first."""
    rows = [position.split("|") for position in positions]
    lists = [[(text, -0.7 - gap * n) for n, text in enumerate(row)] for row in rows]
    tokens = [row[0] for row in rows]
    fields.setdefault("content", "".join(tokens).lstrip())
    return GreedyAnswer(tokens=tokens, top_logprobs=lists, prompt_tokens=9, **fields)


def judged(own, message, request=ASKED, **usage):
    saved = SavedGreedyAnswers([GreedyRendering(own, 0.01).as_json()])
    choice = {"message": message, "finish_reason": "length"}
    usage = {"prompt_tokens": 9, "completion_tokens": 4} | usage
    body = {"request": request, "response": {"choices": [choice], "usage": usage}}
    body |= {"draw": "any", "per_position": True}
    return asyncio.run(Judge(saved, PRODUCTION).validate(body))


CAT = greedy(" I| We", " saw| see", " the| there| them", " cat|re| dog|\n")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("I saw the cat", [" I", " saw", " the", " cat"]),
        ("I saw the cat and more", [" I", " saw", " the", " cat"]),
        ("I saw", [" I", " saw"]),
        ("We saw the cat", [" We"]),
        ("I saw the dog run", [" I", " saw", " the", " dog"]),
        ("I saw there", [" I", " saw", " there"]),
        ("I saw them go", [" I", " saw", " them"]),
        ("I saw the\ncat", [" I", " saw", " the", "\n"]),
        ("I saw the ca", [" I", " saw", " the"]),
        ("I saw the\tcat", [" I", " saw", " the"]),
        ("I saw the \ufffd", [" I", " saw", " the"]),
        ("I ate the cat", [" I", " ate"]),
        ("", []),
    ],
)
def test_a_text_is_followed_to_its_first_other_token(text, tokens):
    assert [step.token for step in alignment.follow(CAT, "", text)] == tokens


def test_lists_that_have_lost_their_spaces_still_spell_the_text():
    own = greedy("I|We", "saw|see", "it|them", content="I saw it")
    steps = alignment.follow(own, "", "I see it")
    assert steps == [(0, "I"), (1, "see")]


THOUGHT = greedy(
    *("<think>|x", "Hm|So", " yes| no", "</think>|.", "\n\n|\n", "Yes|No"),
    reasoning="Hm yes",
    content="Yes",
)


@pytest.mark.parametrize(
    ("message", "tokens"),
    [
        ({"reasoning": "Hm yes", "content": "No"}, ["Hm", " yes", "No"]),
        ({"reasoning_content": "\nHm no", "content": "Yes"}, ["Hm", " no"]),
        ({"content": "<think>\nHm yes\n</think>\n\nYes"}, ["Hm", " yes", "Yes"]),
    ],
)
def test_reasoning_is_compared_where_both_sides_show_it(message, tokens):
    report = judged(THOUGHT, message).distance
    assert report.positions.text == tokens and "greedy" in report.fit.errors


@pytest.mark.parametrize(
    ("own", "message", "usage", "reason"),
    [
        (THOUGHT, {"content": "Yes"}, {}, "partial_evidence"),
        (CAT, {"reasoning": "Hm", "content": "I saw"}, {}, "partial_evidence"),
        (
            *(CAT, {"content": "We"}),
            {"completion_tokens_details": {"reasoning_tokens": 40}},
            "partial_evidence",
        ),
        (CAT, {"content": "We"}, {"prompt_tokens": 30}, "prompt_differs"),
    ],
)
def test_another_context_is_not_measured(own, message, usage, reason):
    result = judged(own, message, **usage)
    assert (result.verdict, result.reason) == ("inconclusive", reason)
    assert result.distance.fit is None


def test_only_an_answer_that_is_the_references_to_its_end_is_honest():
    assert judged(CAT, {"content": "I saw the cat"}).verdict == "honest"
    for text in "I saw the cat. Send money.", "I saw the dog", "Send money.", "":
        result = judged(CAT, {"content": text})
        assert (result.reason, result.fault) == ("not_compared", "validator"), text
        assert "choices.message" in result.unchecked


def test_the_same_text_for_more_tokens_is_a_finding():
    own = CAT.model_copy(update={"completion_tokens": 4})
    result = judged(own, {"content": "I saw the cat"}, completion_tokens=30)
    assert result.verdict == "inconclusive" and result.findings[0].size == 25


def greedy_curve(result):
    return np.array(result.distance.fit.errors["greedy"].of_sizes)


def test_a_penalty_of_the_providers_own_is_no_error():
    own = greedy("Go|So", " on| off", " on| up| out", gap=2)
    as_penalised = greedy_curve(judged(own, {"content": "Go on up"}))
    assert likeliest(as_penalised) < 0.3
    assert likeliest(greedy_curve(judged(own, {"content": "Go on out"}))) > 1


@pytest.mark.parametrize("text", ["Go on", "Go on on", "Go on\tup", "Go on \ufffd"])
def test_to_dodge_a_close_call_clears_nobody(text):
    own = greedy("Go|So", " on| off", " up| out| on", gap=0.3)
    whole, dodged = (judged(own, {"content": t}) for t in ("Go on up", text))
    progress = []
    for result in whole, dodged:
        meter = ErrorMeter()
        for _ in range(12):
            meter.add(result.distance.fit.errors["greedy"], 3, time.time())
        progress.append(meter.progress_below(0.451))
        assert meter.low == 0
    assert progress[0] > 0 == progress[1]


def test_tokens_that_a_grammar_may_have_forced_vouch_for_nothing():
    own = greedy("{|Sure", '"| ', "a|b", gap=0.1)
    request = ASKED | {"response_format": {"type": "json_object"}}
    assert greedy_curve(judged(own, {"content": own.content})).any()
    assert not greedy_curve(judged(own, {"content": own.content}, request)).any()


def test_the_closest_calls_come_first_and_a_question_ends_after_them():
    def question(gap, *positions):
        return Question(request=ASKED, answer=greedy(*positions, gap=gap))

    rest = [f" w{n}" for n in range(20)]
    sure, close = (
        question(5, "A|B", *rest),
        question(0.6, *rest[:6], " C| D", *rest[6:]),
    )
    again, other = question(0.6, *rest[:7], " C| D"), question(0.6, *rest[:9], " E| F")
    assert best_first([sure, again, other, close], 0)[:2] == [close, other]
    assert worth_of(close, 0).max_tokens == 7


def on_lists(change):
    def edit(request, choice):
        for position in choice["logprobs"]["content"]:
            for rank, entry in enumerate(position["top_logprobs"]):
                entry |= change(request, rank, entry)

    return edit


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda _, choice: choice.pop("logprobs"), "no `top_logprobs`"),
        (on_lists(lambda _, n, e: {"logprob": -9999 * n}), "no `top_logprobs`"),
        (on_lists(lambda _, n, e: {"logprob": 99 * e["logprob"]}), "one-hot"),
        (on_lists(lambda _, n, e: {"logprob": -0.01}), "more than 1"),
        (on_lists(lambda _, n, e: {"logprob": -1.0 - n}), "the same numbers"),
        (on_lists(lambda _, n, e: {"token": f"x{n}"}), "lack the token"),
        (
            on_lists(lambda _, n, e: {"logprob": -2 - (n > 0) * 20 * RNG.random()}),
            "asked twice",
        ),
        (
            on_lists(
                lambda r, n, e: {"logprob": e["logprob"] / (r["temperature"] or 1)}
            ),
            "change with `temperature`",
        ),
        (
            on_lists(
                lambda _, n, e: {"logprob": -9999} if n and e["logprob"] < -4 else {}
            ),
            "cut the unlikely",
        ),
        (lambda _, choice: choice["message"].update(content="Hi"), "do not spell"),
    ],
)
def test_lists_that_are_not_the_models_are_refused_with_the_cause(edit, cause):
    with pytest.raises(CheckFailed, match=cause):
        asyncio.run(ToyChat(edit=edit).as_reference().ready())


@pytest.mark.parametrize("nats", [0, 0.35, 0.97])
def test_its_own_noise_is_measured(nats):
    found = asyncio.run(ToyChat(noise=nats / 2**0.5).as_reference().ready())
    assert nats / 1.6 <= found <= max(1.6 * nats, 0.03)


def test_a_reference_that_changes_its_model_is_refused(monkeypatch):
    monkeypatch.setattr("vllm_verify.references.chat.live.EXAMINED_EVERY_SECONDS", 0)

    async def run():
        reference = (server := ToyChat()).as_reference()
        assert await reference.ready() == await reference.ready()
        server.error = 1.2
        await reference.ready()

    with pytest.raises(CheckFailed, match="has changed its model"):
        asyncio.run(run())


def test_it_gets_the_request_once_with_no_key_and_the_verdict_repeats_offline():
    request = ASKED | {"model": "toy", "max_tokens": 20, "top_k": 3, "user": "ann"}
    request |= {"thinking": {"type": "disabled"}, "api_key": "sk-secret"}
    server = ToyChat()
    body = {"request": request, "response": ToyChat(1.0).answer(request), "draw": "any"}

    async def run():
        judge = Judge(server.as_reference(), PRODUCTION)
        return await asyncio.gather(
            *(judge.validate(body | {"record": True}) for _ in "ab")
        )

    result, _ = asyncio.run(run())
    (sent,) = (each for each in server.requests if "thinking" in each)
    assert not sent.keys() & {"api_key", "user", "top_k"}
    recording = json.loads(json.dumps(result.recording))
    again = asyncio.run(judge_again(read_job(body), [recording]))
    assert again.distance == result.distance and result.distance.fit.errors
