# SPDX-License-Identifier: Apache-2.0
"""`vllm validate calibrate --pairs` fits from top logprobs alone, with no server."""

import gzip

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.answers import ask
from tests.v1.validation.cli_runner import json_lines, save, validate
from vllm_verify.policies.built_in import load_policy

NATS = 0.6


def side(logits, tokens):
    return [
        {
            "token": str(token),
            "top_logprobs": [
                {"token": str(i), "logprob": row[i]} for i in np.argsort(-row)[:5]
            ],
        }
        for token, row in zip(tokens, log_softmax(logits, axis=1), strict=True)
    ]


def pair(seed, temperature=1, nats=NATS):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.standard_normal((48, 30))
    noisy = logits + rng.normal(0, nats / 2**0.5, logits.shape)
    return {
        "executor": side(noisy / temperature, noisy.argmax(1)),
        "validator": side(logits / temperature, noisy.argmax(1)),
        "temperature": temperature,
    }


PAIRS = [pair(seed) for seed in range(16)]


def calibrate(path, *options):
    output = path.parent / "fleet.json"
    run = validate("calibrate", "--pairs", path, "--output", output, "--json", *options)
    return run, load_policy(str(output)) if output.exists() else None


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_it_finds_the_noise(tmp_path, temperature):
    run, policy = calibrate(save(tmp_path, *(pair(n, temperature) for n in range(16))))
    assert (run.status, run.summary["held_out"]["honest"]) == (0, 5)
    assert run.summary["noise"]["rms"] == pytest.approx(NATS, rel=0.15)
    assert policy.noise.rms == pytest.approx(1.5 * NATS, rel=0.15)
    assert 20 < run.summary["tokens_to_convict_a_swap"] < 1000


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_the_way_it_was_saved_changes_nothing(tmp_path, encode):
    (tmp_path / "saved").write_bytes(encode(json_lines(*PAIRS)))
    assert calibrate(tmp_path / "saved")[1] == calibrate(save(tmp_path, *PAIRS))[1]


def test_bad_and_repeated_records_are_named_and_left_out(tmp_path):
    unrelated = {**PAIRS[0], "validator": [{"token": "x", "top_logprobs": []}]}
    run, _ = calibrate(save(tmp_path, *PAIRS, PAIRS[0], {"executor": 1}, unrelated))
    assert [run.summary[key] for key in ("fitted", "repeated", "skipped")] == [11, 1, 2]
    assert ":18: " in run.err and "`executor`" in run.err
    assert "begin with different tokens" in run.err


def named(name, seeds, nats):
    return [pair(seed, nats=nats) | {"executor_name": name} for seed in seeds]


def test_it_names_the_executor_that_spoils_the_policy(tmp_path):
    fleet = *named("a", range(6), 0.2), *named("b", range(6, 12), 0.25)
    run, _ = calibrate(save(tmp_path, *fleet))
    assert (run.status, run.summary["problems"]) == (0, [])
    assert not any(each["is_outlier"] for each in run.summary["executors"])

    run, _ = calibrate(save(tmp_path, *fleet, *named("swap", range(12, 18), 2)))
    found = [(e["executor"], e["is_outlier"]) for e in run.summary["executors"]]
    assert found == [("swap", True), ("b", False), ("a", False)]
    assert (run.status, run.summary["tokens_to_convict_a_swap"]) == (3, None)
    assert run.summary["tokens_without_outliers"] < 200


def test_a_rare_noisy_executor_is_not_left_to_be_convicted(tmp_path):
    fleet = *named("many", range(24), 0.1), *named("rare", [24], 0.5)
    run, _ = calibrate(save(tmp_path, *fleet))
    assert run.status == 1
    assert "rare is noisier than it allows" in run.summary["problems"][-1]


def test_a_slow_policy_is_no_success(tmp_path):
    run, _ = calibrate(save(tmp_path, *PAIRS), "--within", 20)
    assert run.status == 3
    assert "to catch a swapped model; --within is 20" in run.summary["problems"][0]


def test_it_reads_a_real_servers_responses(tiny_server, tmp_path):
    fields = {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}
    requests = [
        ask(**fields, seed=seed, inference_id=None, max_tokens=32, ignore_eos=True)
        for seed in range(16)
    ]
    answers = tiny_server.chat_all(requests)
    replays = tiny_server.chat_all(
        [
            {**request, "enforced_tokens": {"tokens": enforced(answer)}}
            for request, answer in zip(requests, answers, strict=True)
        ]
    )
    records = (
        {"executor": answer, "validator": replay}
        for answer, replay in zip(answers, replays, strict=True)
    )
    run, _ = calibrate(save(tmp_path, *records))
    assert (run.status, run.summary["fitted"]) == (0, 11)
    assert run.summary["noise"]["rms"] < 0.01


def enforced(answer):
    content = answer["choices"][0]["logprobs"]["content"]
    return [{"token": item["token"].removeprefix("token_id:")} for item in content]
