# SPDX-License-Identifier: Apache-2.0
"""Models whose prefill differs from their decode. None is small enough to download,
so a small model's configuration is given what marks them."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.servers import SMALL_MODEL
from vllm.config import ModelConfig
from vllm.entrypoints.openai.validation.measuring import needs_decode
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.header import long_rope_factors
from vllm.v1.deterministic.params import GivenTokens

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e5,
    "original_max_position_embeddings": 1024,
    "short_factor": [1.0] * 32,
    "long_factor": [4.0] * 32,
}


@pytest.mark.parametrize(
    ("overrides", "extra_args", "expected"),
    [
        ({}, None, False),
        ({"rswa_window": 128}, None, True),
        ({"architectures": ["HrmTextForCausalLM"]}, None, True),
        ({}, {"prefix_lm_len": 4}, True),
    ],
)
def test_which_models_decode(overrides, extra_args, expected):
    config = SimpleNamespace(
        model_config=ModelConfig(SMALL_MODEL, hf_overrides=overrides),
        cache_config=SimpleNamespace(kv_sharing_fast_prefill=False),
    )
    rendered = SimpleNamespace(
        engine=SimpleNamespace(vllm_config=config),
        engine_input={"type": "token"},
        params=SamplingParams(extra_args=extra_args),
    )
    assert needs_decode(rendered) is expected


@pytest.mark.parametrize(
    ("overrides", "length", "expected"),
    [
        ({}, 1025, None),
        ({"rope_parameters": LONG_ROPE}, 1024, "short"),
        ({"rope_parameters": LONG_ROPE}, 1025, "long"),
    ],
)
def test_long_rope(overrides, length, expected):
    model = ModelConfig(SMALL_MODEL, hf_overrides=overrides, max_model_len=length)
    assert long_rope_factors(model) == expected


@pytest.mark.parametrize("in_prefill", [None, True, False])
def test_deepseek_keeps_the_rows_that_are_measured(monkeypatch, in_prefill):
    from vllm.models.deepseek_v41.nvidia import model_state

    monkeypatch.setattr(model_state.DefaultModelState, "add_request", lambda *_: None)
    state = object.__new__(model_state.DeepseekV41ModelState)
    state._replay_start_np, state._keeps_rows_np = np.zeros(1), np.zeros(1, bool)
    state.decoder_replay_layers = object()
    outputs = SimpleNamespace(enable_return_routed_experts=False)
    state.vllm_config = SimpleNamespace(aux_output_config=outputs)
    params = SamplingParams()
    if in_prefill is not None:
        params._given_tokens = GivenTokens([1], np.array([[1]]), in_prefill)
    state.add_request(0, SimpleNamespace(replay_start=0, sampling_params=params))
    assert state._keeps_rows_np[0] == bool(in_prefill)
