# SPDX-License-Identifier: Apache-2.0
"""The lists that a real server gives, directly and behind hosted APIs."""

import itertools
import math
import time
from contextlib import ExitStack
from functools import cache

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from tests.support.answers import EOS, FLOAT_NOISE, WEATHER
from tests.support.front_ends import CONTEXT, MODEL_NAME
from tests.support.hosted import KEY, hosting
from tests.support.servers import SMALL_MODEL
from vllm_verify.client import Client
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.references import served
from vllm_verify.references.served import ServedReference, backoff
from vllm_verify.references.served.budget import Budget
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.references.served.scorer import Method
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason, UnknownModel
from vllm_verify.wire.request import read_job

KINDS = "whole", "ids", "mixed", "text"
CHAT = {"messages": [{"role": "user", "content": "Tell me about Oslo."}]}
ANSWER = "It is a city by the sea, where ferries cost 4 crowns and nobody hurries."
TOOL_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]},
        {
            "role": "assistant",
            "tool_calls": [
                {
                    "id": "1",
                    "type": "function",
                    "function": {"name": "weather", "arguments": "{}"},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": WEATHER}],
    "tool_choice": "none",
}
tokenizer_at = cache(LocalTokenizer)
STEPS = itertools.count()


class Bench:
    """A reference behind a stand-in, with its coroutines as plain calls."""

    def __init__(self, hosted, portal, http, budget=None, timeout=60, **options):
        self.hosted, self.run = hosted, portal.call
        client = Client(http, hosted.url, {"Authorization": f"Bearer {KEY}"}, timeout)
        connection = Connection(client, Budget(budget))
        self.count = connection.budget.add
        self.reference, self.chat = ServedReference(connection, **options), CHAT

    def ready(self):
        return self.run(self.reference.ready)

    def render(self, request=CHAT):
        case = read_job({"request": request, "response": {}, "draw": "any"})
        return self.run(self.reference.render, case, request)

    def score(self, answer=ANSWER):
        rendering = self.render(self.chat)
        if isinstance(answer, str):
            answer = self.run(rendering.vocabulary.encode, answer)
        return self.run(rendering.score, answer, np.empty((len(answer), 0), int))

    def failure(self, *answer):
        with pytest.raises(CheckFailed) as raised:
            self.score(*answer)
        finding = raised.value
        assert (finding.reason, finding.fault) == ("reference_failed", "validator")
        return finding.detail


@pytest.fixture
def bench(front_ends, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 0)

    async def session():
        return aiohttp.ClientSession()

    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        http = portal.call(session)
        stack.callback(portal.call, http.close)

        def start(kind, *flags, **options):
            if kind != "whole":
                own = tokenizer_at(front_ends.engine.model_config.tokenizer)
                options = {"model": MODEL_NAME, "tokenizer": own} | options
            hosted = stack.enter_context(hosting(front_ends(*flags), kind))
            return Bench(hosted, portal, http, **options)

        yield start


@pytest.mark.parametrize("kind", KINDS)
def test_lists_are_those_that_the_model_generated_with(bench, front_ends, kind):
    own = bench(kind)
    tokens = own.run(own.render().vocabulary.encode, ANSWER)
    lists = own.score(tokens)

    assert lists.ids.shape == (len(tokens), 20 if kind == "whole" else 5)
    prompt, listed = own.render().prompt, 0
    for at in range(0, len(tokens), 3):
        request = {"prompt": prompt + tokens[:at], "max_tokens": 1, "temperature": 0}
        request |= {"logprobs": 20, "return_tokens_as_token_ids": True}
        (top,) = front_ends().chat(request)["choices"][0]["logprobs"]["top_logprobs"]
        count = (lists.ids[at] >= 0).sum()
        best = sorted(top, key=top.get, reverse=True)
        assert [f"token_id:{t}" for t in lists.ids[at, :count]] == best[:count]
        expected = [top[name] for name in best[:count]]
        assert lists.logprobs[at, :count] == pytest.approx(expected, abs=FLOAT_NOISE)
        assert count == 20 or top[best[count]] <= lists.ceiling[at] + FLOAT_NOISE
        listed += count / lists.ids.shape[1]
    assert listed > 0.8 * len(tokens) / 3
    assert (lists.token < lists.ceiling).any() and np.isfinite(lists.token).all()
    assert own.run(own.count, 0) >= own.hosted.billed > 0


@pytest.mark.parametrize("kind", ["whole", "ids"])
@pytest.mark.parametrize(
    "request_",
    [
        CHAT,
        TOOL_CHAT,
        CHAT | {"add_generation_prompt": False},
        {"prompt": "Once é"},
        {"prompt": [[5, 6, 7]]},
    ],
)
def test_the_prompt_is_the_servers(bench, front_ends, kind, request_):
    reply = front_ends().chat(request_ | {"max_tokens": 1, "return_token_ids": True})
    expected = reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]
    rendering = bench(kind).render(request_)
    assert rendering.prompt == expected and EOS in rendering.end_ids


def test_the_prompt_of_a_response(bench, front_ends):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    ]
    request = {"input": items, "instructions": "Be brief.", "max_output_tokens": 1}
    request["tools"] = [{"type": "function", **WEATHER}]
    billed = front_ends.parsing("hermes").chat(request)["usage"]["input_tokens"]
    assert bench("whole").render(request).prompt_length == billed


def test_tokenize_alone_names_many_tokens_in_a_few_calls(bench, front_ends):
    own, local = bench("whole"), tokenizer_at(front_ends.engine.model_config.tokenizer)
    remote, tokens = own.render().vocabulary, list(range(0, 49152, 16))
    texts = own.run(local.texts, tokens)
    pieces = [text.encode() for text in texts] + [b"no such token", b"\xe2", b""]
    before = len(own.hosted.requests)

    ours, theirs = (np.array(own.run(v.ids_of, pieces)) for v in (remote, local))
    assert ((ours == theirs) | (ours == -1)).all() and (ours == theirs).mean() > 0.99
    assert own.run(remote.texts, tokens) == texts
    assert len(own.hosted.requests) - before < 8


def test_an_outage_that_ends_during_discovery_leaves_no_worse_dialect(bench):
    own, failing = bench("whole"), iter([web.Response(text="?") for _ in range(3)])
    own.hosted.before = lambda request: "max_tokens" in request and next(failing, None)
    dialect = own.ready().scorer.dialect
    assert dialect.method is Method.PROMPT_LOGPROBS


def test_a_text_cannot_carry_another_split(bench):
    own = bench("text")
    encode = own.render().vocabulary.encode
    start, *halves = (own.run(encode, t) for t in ("It is a", " ci", "ty by the sea"))
    lists = own.score(start + halves[0] + halves[1])
    assert len(lists) == len(start) and np.isfinite(lists.token).all()


@pytest.mark.parametrize("kind", KINDS)
def test_honest_answers_are_judged_as_far_as_they_can_be(bench, front_ends, kind):
    own = bench(kind)
    judge, counts = Judge(own.reference, DEFAULT), []
    for seed in range(6):
        request = CHAT | {"seed": seed, "temperature": seed % 3 / 2, "max_tokens": 30}
        request |= {"logprobs": True, "top_logprobs": 5, "return_token_ids": True}
        body = {"request": request, "response": front_ends().chat(request)}
        result = own.run(judge.validate, body | {"draw": "vllm", "per_position": True})
        counts.append(len(result.distance.positions.text) if result.distance else 0)
        assert result.reason == (None if counts[-1] >= 15 else "partial_evidence")
        assert ("choices.token_ids" in result.unchecked) == (0 < counts[-1] < 30)
    assert (min(counts) < 30) == (kind == "text")


def test_entries_with_no_one_token_are_left_to_the_tail(bench):
    own = bench("mixed")
    whole = own.score()

    def rename_second(_, reply):
        rows = reply["choices"][0]["logprobs"]["top_logprobs"]
        for row in rows[1:]:
            row["no such token"] = row.pop(sorted(row, key=row.get)[-2])

    own.hosted.after = rename_second
    cut = own.score()
    assert (cut.ids[:, 1:] == -1).all() and (cut.ids[:, 0] == whole.ids[:, 0]).all()
    assert (cut.ceiling >= whole.logprobs[:, 1]).all()


def test_parts_of_characters_are_scored(bench):
    exact, by_text = (bench(kind).score("猫が 🦊 é") for kind in ("ids", "mixed"))
    assert by_text.token == pytest.approx(exact.token, abs=FLOAT_NOISE)
    assert ((by_text.ids == exact.ids) | (by_text.ids == -1)).all()


LONG_CHAT = {"messages": [{"role": "user", "content": "Oslo or Bergen? " * 30}]}


def call_all_prompts_long(monkeypatch):
    for module in served, served.scorer:
        monkeypatch.setattr(module, "LONG_PROMPT", 1)


def assert_same(lists, expected):
    assert lists.token == pytest.approx(expected.token, abs=FLOAT_NOISE)
    assert (lists.ids == expected.ids).mean() > 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prompts_rows_are_dropped_and_its_tokens_still_checked(
    bench, monkeypatch, kind
):
    own = bench(kind)
    own.chat = LONG_CHAT
    expected = own.score()
    call_all_prompts_long(monkeypatch)
    assert_same(own.score(), expected)

    def with_one_changed(prompt):
        if len(prompt) < 150:  # The canary
            return prompt
        if isinstance(prompt, str):
            return prompt.replace(" or ", " and ", 1)
        return [*prompt[:9], 40_000, *prompt[10:]]

    change = on_prompts(with_one_changed)["before"]
    own.hosted.before = lambda request: "max_tokens" in request and change(request)
    assert "another token" in own.failure()


def test_vllm_with_scale_out_sends_only_the_answers_rows(bench, monkeypatch):
    own, rows = bench("whole", "--enable-scale-out"), []
    own.chat = LONG_CHAT
    expected = own.score()
    call_all_prompts_long(monkeypatch)
    own.hosted.after = lambda _, reply: rows.append(reply.get("prompt_logprobs"))
    for _ in "computed", "cached":
        assert_same(own.score(), expected)
        assert sum(map(bool, rows[-2])) == len(expected) < len(rows[-2]) / 4

    def with_one_changed(request):
        if len(request.get("token_ids", ())) > 100:
            request["token_ids"][9] += 1

    own.hosted.before = with_one_changed
    assert "another token" in own.failure()


@pytest.mark.parametrize("how", ["ignores the start", "restarts without the flag"])
def test_a_server_that_cannot_skip_rows_is_asked_for_all(
    bench, front_ends, monkeypatch, caplog, how
):
    own = bench("whole", "--enable-scale-out")
    caplog.set_level("WARNING", "vllm_verify")
    expected = own.score()
    call_all_prompts_long(monkeypatch)
    if how == "ignores the start":
        own.hosted.before = lambda request: request.get("sampling_params", {}).pop(
            "prompt_logprob_start", None
        )
    else:
        own.score()
        own.hosted.server = front_ends()
        assert "403" in own.failure()
    assert_same(own.score(), expected)
    assert "--enable-scale-out" in caplog.text


def scored(reply):
    return [choice["logprobs"] for choice in reply["choices"] if choice["logprobs"]]


def on_prompts(change):
    def before(request):
        prompt = request["prompt"]
        if isinstance(prompt, list) and isinstance(prompt[0], list):
            request["prompt"] = list(map(change, prompt))
        else:
            request["prompt"] = change(prompt)

    return {"before": before}


def on_logprobs(change):
    def after(request, reply):
        for own in scored(reply):
            for at, row in list(enumerate(own["top_logprobs"]))[1:]:
                row.update({name: change(v, request) for name, v in row.items()})
                own["token_logprobs"][at] = change(own["token_logprobs"][at], request)

    return {"after": after}


def shift_lists(_, reply):
    for own in scored(reply):
        rows = own["top_logprobs"]
        own["top_logprobs"] = [None, rows[1], *rows[1:-1]]


def drift(request):
    """Another amount for each request."""
    if "drift" not in request:
        request["drift"] = next(STEPS) % 7
    return request["drift"]


def started(prompt):
    return "<|im_start|>" + prompt if isinstance(prompt, str) else [1, *prompt]


def reply_of(**options):
    return {"before": lambda _: web.Response(**options)}


FAULTS = {
    "truncates": (on_prompts(lambda prompt: prompt[-20:]), "it truncates"),
    "adds a start token": (on_prompts(started), "start token"),
    "reads other tokens": (on_prompts(lambda prompt: prompt[::-1]), "another token"),
    "gives logits": (on_logprobs(lambda value, _: value + 5), "more than 1"),
    "gives NaN": (on_logprobs(lambda *_: math.nan), "unreadable"),
    "gives a page": (reply_of(text="<html>"), "unreadable"),
    "gives no choice": (reply_of(text='{"choices": []}'), "one choice"),
    "breaks": (reply_of(status=500), "500"),
    "is slow": ({"delay": 5}, "no answer in"),
}


@pytest.mark.parametrize("kind", ["ids", "mixed"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_the_start_and_later_and_passes(bench, kind, fault):
    own, (changes, words) = (
        bench(kind, timeout=2 if "slow" in fault else 60),
        FAULTS[fault],
    )
    sound = {name: getattr(own.hosted, name) for name in changes}
    for _ in "start", "later":
        vars(own.hosted).update(changes)
        assert words in own.failure()
        vars(own.hosted).update(sound)
        assert np.isfinite(own.score().token).all()


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"after": shift_lists}, "off by one"),
        (on_logprobs(lambda v, request: v / request["temperature"]), "temperature"),
        (on_logprobs(lambda v, _: v if v > -8 else -9999), "raw logprobs"),
        (on_logprobs(lambda v, request: v - drift(request)), "agree with itself"),
        ({"before": lambda request: request.pop("echo", None)}, "`echo`"),
    ],
)
def test_an_unsound_reference_is_never_used(bench, changes, words):
    own = bench("ids")
    vars(own.hosted).update(changes)
    assert words in own.failure()


@pytest.mark.parametrize("kind", ["ids", "text"])
def test_no_score_of_a_changed_model_gets_out(bench, kind):
    own = bench(kind)
    own.score()
    vars(own.hosted).update(on_logprobs(lambda value, _: 1.2 * value))
    assert "changed its model" in own.failure()
    assert "changed its model" in own.failure("Another answer.")
    own.hosted.after = lambda *_: None
    own.score()


def test_a_narrower_policy_holds_it_to_less_noise(bench):
    own = bench("ids")
    own.score()
    vars(own.hosted).update(on_logprobs(lambda value, _: value - 0.1))
    own.score()
    own.run(own.reference.confirm, 0.13)
    with pytest.raises(CheckFailed, match="noisier than the chosen policy"):
        own.run(own.reference.confirm, 0.05)


def test_it_is_examined_again_in_time_and_under_a_new_fingerprint(bench, monkeypatch):
    own = bench("ids")

    def calls():
        before = len(own.hosted.requests)
        own.score()
        return len(own.hosted.requests) - before

    own.ready()
    assert calls() == 1
    monkeypatch.setattr(served, "EXAMINED_EVERY_SECONDS", 0)
    own.hosted.after = lambda _, reply: reply.update(system_fingerprint="new")
    assert calls() > 1 and calls() > 1


def test_a_changed_tokenizer_is_found_before_blame(bench):
    own = bench("whole")
    own.run(own.reference.confirm)
    own.hosted.before = lambda request: request.update(add_generation_prompt=True)
    with pytest.raises(CheckFailed, match="changed its tokenizer"):
        own.run(own.reference.confirm)


def test_what_a_reference_lacks_is_named(bench):
    assert "--tokenizer" in bench("ids", tokenizer=None).failure()
    assert "--model" in bench("ids", model=None).failure()
    assert "does not exist" in bench("ids", model="other").failure()


def test_what_no_wait_would_mend(bench):
    own = bench("whole")
    room = CONTEXT - own.render().prompt_length
    full = own.score([100] * room)
    assert np.isfinite(full.token).all() and len(full) == room - 1

    def outcome(call, *args):
        with pytest.raises(CheckFailed) as raised:
            call(*args)
        return raised.value.reason, raised.value.fault

    beyond_it = Reason.LIMIT_EXCEEDED, Fault.VALIDATOR
    assert outcome(own.score, [100] * (room + 1)) == beyond_it
    assert outcome(bench("ids").score, [100] * CONTEXT) == beyond_it
    assert outcome(own.score, [10**6]) == (Reason.MALFORMED_EVIDENCE, Fault.UNKNOWN)
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    seeing = {"messages": [{"role": "user", "content": [image]}]}
    assert outcome(own.render, seeing) == beyond_it
    with pytest.raises(UnknownModel):
        own.render(CHAT | {"model": "other"})
    for wrong in (
        {"messages": [{"content": 1}]},
        {"prompt": ["a", "b"]},
        {"prompt": "\ud800"},
    ):
        for each in own, bench("ids"):
            with pytest.raises(BadRequest):
                each.render(wrong)


def test_the_budget_is_never_passed(bench):
    own = bench("ids", budget=600)
    with pytest.raises(CheckFailed, match="daily budget of 600"):
        for _ in range(20):
            own.score()
    assert 500 < own.hosted.billed <= own.run(own.count, 0) <= 600


def test_retry_after_is_honoured(bench):
    own, times = bench("ids"), []
    own.ready()

    def busy_once(_):
        times.append(time.monotonic())
        return len(times) == 1 and web.Response(
            status=429, headers={"Retry-After": "2"}
        )

    own.hosted.before = busy_once
    own.score()
    assert times[1] - times[0] >= 2

    vars(own.hosted).update(reply_of(status=503, headers={"Retry-After": "600"}))
    before = len(own.hosted.requests), own.run(own.count, 0)
    assert "busy" in own.failure() and "busy" in own.failure("Another answer.")
    assert (len(own.hosted.requests) - 1, own.run(own.count, 0)) == before


def test_an_answer_that_fails_is_not_paid_for_again_at_once(bench, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 60)
    own = bench("ids")
    vars(own.hosted).update(on_prompts(lambda prompt: prompt[-60:]))
    assert "truncates" in own.failure(ANSWER * 4)
    own.score()
    before = len(own.hosted.requests)
    assert "truncates" in own.failure(ANSWER * 4)
    assert len(own.hosted.requests) == before


def test_a_named_tokenizer_brings_its_generation_config(tmp_path):
    tokenizer_at(SMALL_MODEL)._own.save_pretrained(tmp_path)
    config = '{"eos_token_id": [0, 7], "presence_penalty": 1.5, "do_sample": true}'
    (tmp_path / "generation_config.json").write_text(config)
    own = LocalTokenizer(str(tmp_path))
    assert (own.end_ids, own.defaults) == ({0, 7, EOS}, {"presence_penalty": 1.5})
    with pytest.raises(ValueError, match="Cannot load the tokenizer"):
        LocalTokenizer(str(tmp_path / "none"))
