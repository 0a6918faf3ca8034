# SPDX-License-Identifier: Apache-2.0
"""Which policy a server picks, and whether it trusts itself to apply it."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from transformers import AutoConfig, GraniteMoeConfig

from tests.support.answers import FLOAT_NOISE, artifact_of, ask, outcome, profile_of
from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import Node, made_up_text
from tests.support.servers import SMALL_MODEL, VALIDATE, serve
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.validation import self_check
from vllm.entrypoints.openai.validation.policies import choose_policy
from vllm.v1.deterministic.executing.precision import precision_of, quantised_bits
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.result import ValidationResponse

SELF_CHECK = {"VLLM_VALIDATION_SELF_CHECK": "1"}
# A short context keeps the self-check short.
SMALL = "--max-model-len", "96", "--kv-cache-memory-bytes", "64M"
IDS = {"return_token_ids": True}
WIDEST = PRODUCTION.model_dump(mode="json") | {"name": "widest"}
WIDEST["noise"]["nats"] = 10


def config_of(folder, model=None):
    (model or AutoConfig.from_pretrained(SMALL_MODEL)).save_pretrained(folder)
    args = EngineArgs(str(folder), dtype="bfloat16", skip_tokenizer_init=True)
    return args.create_engine_config()


def test_a_dense_model_gets_default_until_it_is_quantised(tmp_path, monkeypatch):
    config = config_of(tmp_path)
    assert choose_policy(config).name == "default"
    config.cache_config.cache_dtype = "fp8_e4m3"
    assert precision_of(config) == ("bfloat16,kv:fp8_e4m3", 8)
    assert choose_policy(config).name == "production"
    config.cache_config.cache_dtype, config.model_config.quantization = "auto", "fp8"
    assert choose_policy(config).name == "production"
    monkeypatch.setenv("VLLM_VALIDATION_POLICY", "default")
    assert choose_policy(config).name == "default"


def test_a_quantised_recurrent_state_counts(tmp_path):
    config = config_of(tmp_path)
    config.cache_config.mamba_ssm_cache_dtype = "int8"
    assert precision_of(config) == ("bfloat16,ssm:int8", 8)


def test_a_mixture_of_experts_gets_production(tmp_path):
    model = GraniteMoeConfig(architectures=["GraniteMoeForCausalLM"])
    assert choose_policy(config_of(tmp_path, model)).name == "production"


@pytest.mark.parametrize(
    ("method", "described", "bits"),
    [
        ("fp8", {"fmt": "e4m3", "weight_block_size": [128, 128]}, 8),
        ("awq", {"bits": 4, "group_size": 128}, 4),
        ("modelopt_fp4", {"quant_algo": "NVFP4"}, 4),
        ("compressed-tensors", {"weights": {"num_bits": 8}, "ignore": ["mlp.w2"]}, 8),
        ("bitsandbytes", {"load_in_4bit": False, "load_in_8bit": True}, 8),
        ("unheard-of", None, 8),
    ],
)
def test_the_width_of_quantised_weights(method, described, bits):
    assert quantised_bits(method, described) == bits


@pytest.mark.parametrize(("bits", "counts"), [("8", True), ("4", False)])
def test_a_coarser_executor_is_measured_but_not_honest(tiny_server, bits, counts):
    response = tiny_server.chat(request := ask())
    setup = artifact_of(response)["setup"]
    assert (setup["precision"], setup["precision_bits"]) == ("float32", "32")
    setup["precision_bits"] = bits
    result = tiny_server.validate(request, response)
    assert outcome(result) == ("inconclusive", "setup_differs", "unknown")
    distance = result["distance"]
    assert (distance["policy"], distance["counts"]) == ("production", counts)


@pytest.mark.parametrize("draw", ["contract", "vllm"])
def test_a_body_chooses_its_policy(tiny_server, draw):
    request = ask() if draw == "contract" else ask(inference_id=None, **IDS)
    body = {"request": request, "response": tiny_server.chat(request), "draw": draw}
    for policy, name in ("production", "production"), (WIDEST, "widest"):
        result = tiny_server.validate(**body, policy=policy)
        assert (result["policy"], result["distance"]["policy"]) == (policy, name)
    assert "policy" not in tiny_server.validate(**body)
    reply = tiny_server.post(VALIDATE, body | {"policy": __file__})
    assert reply.status_code == 400 and "cannot be a path" in reply.text


@pytest.fixture(scope="module")
def noisy_answer(tiny_server):
    """An honest greedy one, from logits with the widest noise that is on record."""
    request = ask(inference_id=None, temperature=0, max_tokens=64, **IDS)
    prompt = tiny_server.chat(request | {"max_tokens": 1})["prompt_token_ids"]
    rng, tokens = np.random.default_rng(0), []
    for _ in range(request["max_tokens"]):
        step = {"prompt": prompt + tokens, "max_tokens": 1, "logprobs": 10}
        reply = tiny_server.chat(step | {"return_tokens_as_token_ids": True})
        (listed,) = reply["choices"][0]["logprobs"]["top_logprobs"]
        errors = rng.normal(0, RECORDED_NATS / 2**0.5, len(listed))
        best = list(listed)[np.argmax(errors + list(listed.values()))]
        tokens.append(int(best.removeprefix("token_id:")))
    enforced = {"tokens": [{"token": token} for token in tokens]}
    response = tiny_server.chat(request | {"enforced_tokens": enforced})
    return {"request": request, "response": response, "draw": "any"}


def test_only_a_promise_of_less_noise_convicts_a_bare_answer(tiny_server, noisy_answer):
    pinned = noisy_answer | {"profile": profile_of(tiny_server)}
    for body in noisy_answer, pinned:
        assert tiny_server.validate(**body)["verdict"] != "fraud"
    assert tiny_server.validate(**pinned, policy="default")["verdict"] == "fraud"
    rng = np.random.default_rng(0)
    recorded = Node(RECORDED_NATS).pair(made_up_text(rng), rng) | {"sampler": "v1-cuda"}
    assert tiny_server.validate(**recorded)["verdict"] == "honest"


def test_a_bare_answer_that_names_another_model_convicts_nobody(tiny_server):
    request = ask(inference_id=None, **IDS)
    response = tiny_server.chat(request)
    for name, counts in (tiny_server.model, True), ("larger", False):
        result = tiny_server.validate(request, response | {"model": name}, draw="vllm")
        assert result["distance"]["counts"] == counts


def test_the_self_check_is_announced_and_measures_the_servers_noise(
    front_ends, noisy_answer, monkeypatch
):
    monkeypatch.setenv("VLLM_VALIDATION_SELF_CHECK", "1")
    monkeypatch.setattr(self_check, "NUM_TOKENS", 48)
    monkeypatch.setattr(self_check, "logger", log := mock.Mock())
    result = front_ends("--response-role", "assistant").validate(**noisy_answer)
    assert "Validations wait" in log.info.call_args_list[0].args[0]
    assert result["distance"]["fit"]["reference_nats"] < 0.05
    assert outcome(result) == ("inconclusive", "distance_suspect", "unknown")
    # One who trusts a provider that is as noisy draws other lines.
    hold_to_lines(held := ValidationResponse(**result), trusted_nats=RECORDED_NATS)
    assert held.verdict == held.distance.verdict == "honest"


def results_with_noise(from_rows, *policies):
    """Decoding one request gives one row of logits, and a prefill many."""
    extension = "tests.v1.validation.noisy_worker.NoisyLogits"
    env = {**SELF_CHECK, "VLLM_VALIDATION_POLICY": "production"}
    env |= {"PYTHONPATH": str(Path(__file__).parents[3]), "NOISY_FROM_ROWS": from_rows}
    with serve(*SMALL, "--worker-extension-cls", extension, env=env) as server:
        request = ask(max_tokens=32, ignore_eos=True)
        response = server.chat(request)
        return [server.validate(request, response, policy=each) for each in policies]


@pytest.mark.slow
def test_a_server_whose_prefill_is_wrong_decodes():
    for result in results_with_noise("8", None, "default"):
        assert outcome(result) == ("honest", None, None)
        assert result["distance"]["mae"] < FLOAT_NOISE


@pytest.mark.slow
def test_a_server_that_disagrees_with_itself_blames_nobody_else():
    own, narrow, wide = results_with_noise("1", None, "default", WIDEST)
    for result in own, narrow:
        assert outcome(result) == ("inconclusive", "self_check_failed", "validator")
    assert "the body's `policy`" in narrow["detail"]
    assert wide["distance"]["policy"] == "widest"
