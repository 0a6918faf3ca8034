# SPDX-License-Identifier: Apache-2.0
"""The part of an artifact that is known before the first token."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.sample.deterministic_utils import SEED_DOMAIN
from vllm.validation.contracts import choose_contract

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

# The keys of `setup` that a validator heeds. The chat route adds the two on tools.
SETUP_FIELDS = frozenset(
    (
        "max_tokens",
        "stop_token_ids",
        "skip_special_tokens",
        "reasoning_parser",
        "reasoning_end_token_ids",
        "grammar",
        "masked_token_ids_sha256",
        "tool_parser",
        "tool_strict_level",
    )
)

_PENALTIES_OFF = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def artifact_header(
    params: "SamplingParams", prompt_token_ids: list[int], config: "VllmConfig"
) -> dict[str, Any]:
    rule = draw_rule_of(params)
    penalties = {
        name: repr(float(value))
        for name, off in _PENALTIES_OFF.items()
        if (value := getattr(params, name)) != off
    }
    return {
        "contract_version": choose_contract(rule).version,
        "seed_domain": SEED_DOMAIN,
        "inference_id": params.inference_id,
        "seed": str(params.seed or 0),
        "model": config.model_config.served_model_name,
        "prompt_sha256": hash_token_ids(prompt_token_ids),
        "sampling": {
            "temperature": rule.temperature,
            "top_k": rule.top_k,
            "top_p": rule.top_p,
            "min_p": rule.min_p,
            **penalties,
        },
        "setup": _setup(params, config),
    }


def _setup(params: "SamplingParams", config: "VllmConfig") -> dict[str, str]:
    """Server settings that shape this answer. A validator with others must not
    mistake the difference for fraud."""
    setup = {
        "max_tokens": str(params.max_tokens),
        "stop_token_ids": _join(sorted(params.all_stop_token_ids)),
    }
    grammars = config.structured_outputs_config
    if not params.skip_special_tokens:
        setup["skip_special_tokens"] = "false"
    if grammars.reasoning_parser:
        setup["reasoning_parser"] = grammars.reasoning_parser
    if params.structured_outputs is not None:
        options = (
            "disable_any_whitespace",
            "disable_additional_properties",
            "enable_in_reasoning",
        )
        enabled = [name for name in options if getattr(grammars, name)]
        setup["grammar"] = _join([params.structured_outputs._backend, *enabled])
    if params.thinking_token_budget is not None and config.reasoning_config:
        end_ids = config.reasoning_config.reasoning_end_token_ids
        setup["reasoning_end_token_ids"] = _join(end_ids or ())
    if masked := config.model_config.masked_token_ids:
        setup["masked_token_ids_sha256"] = hash_token_ids(sorted(masked))
    return setup


def hash_token_ids(token_ids: list[int]) -> str:
    return hashlib.sha256(np.array(token_ids, dtype=">u4").tobytes()).hexdigest()


def _join(values: Iterable[object]) -> str:
    return ",".join(map(str, values))
