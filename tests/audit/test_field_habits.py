# SPDX-License-Identifier: Apache-2.0
"""Honest engines' habits, and cheats, made of the real engine behind the gateway."""

import pytest

from tests.support.answers import EOS
from tests.support.habits import NO_EVIDENCE, Habit, chat, watching
from tests.support.servers import LARGER_MODEL, serve
from tests.support.traffic import questions

ENDS_SOON = {"extra_body": {"min_tokens": 6}, "logit_bias": {str(EOS): 100}}


def choice(**fields):
    return lambda response: response["choices"][0].update(fields)


def more(**counts):
    def edit(response):
        usage = response["usage"]
        for name, count in counts.items():
            usage[name] += count

    return edit


def without_end_id(response):
    assert response["choices"][0]["token_ids"].pop() == EOS


def in_parts(response):
    message = response["choices"][0]["message"]
    text = message["content"]
    message["content"] = [{"type": "text", "text": t} for t in (text[:5], text[5:])]


def with_prompt_of(extra):
    def edit(response):
        del response["prompt_token_ids"]
        more(prompt_tokens=extra, total_tokens=extra)(response)

    return edit


# The provider's overrides and edit, the app's fields, and the findings.
HONEST = {
    "keeps-the-stop": (
        {"include_stop_str_in_output": True},
        lambda _: None,
        {"stop": ["e"]},
        [],
    ),
    "stop-at-the-cap": ({}, choice(finish_reason="stop"), {}, []),
    "no-end-id": ({}, without_end_id, ENDS_SOON, []),
    "eos": ({}, choice(finish_reason="eos"), ENDS_SOON, []),
    "eos-token": ({}, choice(finish_reason="eos_token"), ENDS_SOON, []),
    "max-tokens": ({}, choice(finish_reason="max_tokens"), {}, []),
    "own-cap": ({"max_tokens": 5}, lambda _: None, {}, ["output_cap"]),
    "parts": ({}, in_parts, {}, []),
    "total": ({}, more(total_tokens=30), {}, ["total"]),
    "one-more": ({}, more(completion_tokens=1, total_tokens=1), {}, ["billing"]),
    "one-less": ({}, more(completion_tokens=-1, total_tokens=-1), {}, []),
    "cached": ({}, with_prompt_of(-4), {}, []),
    "own-seed": ({"seed": 5}, lambda _: None, {}, []),
}
OTHERS = {
    "overbills": ({}, more(completion_tokens=6, total_tokens=6)),
    "rewords": ({}, choice(message={"content": "Buy now."})),
    "longer-prompt": ({}, with_prompt_of(3)),
    "ignores-temperature": ({"temperature": 1}, lambda _: None),
    "cuts-the-prompt": (
        {"truncate_prompt_tokens": 10, "truncation_side": "left"},
        lambda _: None,
    ),
}


@pytest.fixture(scope="module")
def ask(tiny_server, tmp_path_factory):
    habits = {
        name: Habit(tiny_server, *row[:2]) for name, row in (HONEST | OTHERS).items()
    }
    # This validator runs no self-check, so only a policy can say how quiet it is.
    (folder := tmp_path_factory.mktemp("habits")).joinpath("a.toml").write_text(
        '[providers.ignores-temperature]\nurl = "http://127.0.0.1"\npolicy = "default"'
    )
    options = "--validator", tiny_server.url, "--config", "a.toml"
    with watching(folder, habits, *options) as auditor:

        def send(name, count, **fields):
            fields = {"max_tokens": 16, "temperature": 1} | fields
            return chat(
                auditor, name, tiny_server.model, questions(name, count), **fields
            )

        yield send


def kinds(provider):
    return [finding["kind"] for finding in provider["findings"]]


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_habit_is_honest(ask, name):
    found = ask(name, 3, **HONEST[name][2])
    assert (found["honest"], found["reasons"], kinds(found)) == (3, {}, HONEST[name][3])
    assert found["state"] in ("ok", "unchecked")


@pytest.mark.parametrize(
    ("name", "state", "reason", "kind", "why"),
    [
        (
            "overbills",
            "suspect",
            "bill_differs",
            "billing",
            "% more tokens than it delivered",
        ),
        ("rewords", "suspect", "text_differs", "wording", "not that of their tokens"),
        ("longer-prompt", "unverifiable", "prompt_differs", "prompt", "chat template"),
    ],
)
def test_a_mismatch_is_shown_and_proves_nothing(ask, name, state, reason, kind, why):
    found = ask(name, 8)
    assert (found["state"], found["reasons"], kinds(found)) == (
        state,
        {reason: 8},
        [kind],
    )
    assert why in found["why"]


def test_the_forks_engine_tests_a_cut_prompt(ask):
    found = ask("cuts-the-prompt", 3)
    assert (found["state"], kinds(found)) == ("suspect", ["prompt_dropped"])
    assert "from the front" in found["why"] and found["tokens_checked"] == 48


def test_an_ignored_temperature_is_named(ask):
    found = ask("ignores-temperature", 6, temperature=0, max_tokens=48)
    assert (found["state"], found["reasons"]) == ("suspect", {"setting_ignored": 6})
    (finding,) = found["findings"]
    assert "Asked for a `temperature` of" in finding["detail"]
    assert 0.8 < finding["size"] < 1.2


@pytest.fixture(scope="module")
def market(server, tmp_path_factory):
    """`server` runs 135M. All but the last two of these sell it as 360M."""
    with serve(model=LARGER_MODEL, env={"VLLM_VALIDATION_SELF_CHECK": "1"}) as real:
        habits = {
            name: Habit(server) for name in ("plain", "warm", "fixed-seed", "endless")
        }
        habits["no-logprobs"] = Habit(server, {"logprobs": None, "top_logprobs": None})
        habits["cold"] = Habit(server, NO_EVIDENCE | {"temperature": 0.3})
        habits |= {"honest": Habit(real), "padding": Habit(real, {"min_tokens": 48})}
        with watching(
            tmp_path_factory.mktemp("market"), habits, "--validator", real.url
        ) as auditor:

            def states(name, prompts, at_once=4, until=(), **fields):
                seen = []
                for start in range(0, len(prompts), at_once):
                    some = prompts[start : start + at_once]
                    found = chat(
                        auditor, name, LARGER_MODEL, some, **{"max_tokens": 48} | fields
                    )
                    seen.append(found["state"])
                    if seen[-1] in until:
                        break
                print(name, found["answers"], "answers:", seen, found["why"])
                return seen, found

            yield states


@pytest.mark.slow
def test_honest_stock_vllm_is_ok(market):
    states, _ = market("honest", questions("honest", 16), until=["ok"], temperature=0)
    assert states[-1] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "fields"),
    [
        ("plain", 12, {}),
        ("no-logprobs", 12, {}),
        ("warm", 16, {"temperature": 0.7, "max_tokens": 64}),
        ("fixed-seed", 16, {"seed": 7, "max_tokens": 64}),
        ("endless", 8, {"temperature": 0, "extra_body": {"ignore_eos": True}}),
    ],
)
def test_a_smaller_model_is_named(market, name, count, fields):
    ends = "suspect", "fraud"
    states, _ = market(name, questions(name, count), 2, ends, **fields)
    assert "ok" not in states and states[-1] in ends


@pytest.mark.slow
def test_a_cold_smaller_model_is_not_ok(market):
    states, found = market("cold", questions("cold", 16), temperature=1)
    assert "ok" not in states and found["tokens_checked"] > 600


@pytest.mark.slow
def test_padding_is_named(market):
    places = [
        "France",
        "Spain",
        "Japan",
        "Peru",
        "Egypt",
        "Kenya",
        "Italy",
        "India",
        "Chile",
        "Cuba",
        "Iran",
        "Mali",
    ]
    prompts = [f"What is the capital of {place}?" for place in places]
    states, found = market("padding", prompts)
    assert states[-1] == "suspect" and "end_token" in kinds(found)
