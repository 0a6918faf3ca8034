# SPDX-License-Identifier: Apache-2.0
"""Refuses whatever would bypass the draw: per server, then per request."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, get_args

import vllm.envs as envs
from vllm.exceptions import VLLMValidationError
from vllm.v1.deterministic.executing.header import artifact_header
from vllm.v1.deterministic.params import RequestLogprobsMode
from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed
from vllm_verify.wire.routes import MAX_CHOICES

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

_INT64_MAX = 2**63 - 1
# Stock vLLM takes any size of these. The sampler's float32 cannot, nor can the
# messages to the engine.
_RANGES = {
    "repetition_penalty": (1e-36, 3.4e38),
    "top_k": (-1, _INT64_MAX),
    "thinking_token_budget": (-1, _INT64_MAX),
    "stream_interval": (1, _INT64_MAX),
    "repetition_detection.max_pattern_size": (0, _INT64_MAX),
    "repetition_detection.min_count": (-_INT64_MAX, _INT64_MAX),
}


def check_config(config: "VllmConfig") -> None:
    from vllm.platforms import current_platform

    model = config.model_config
    if not envs.VLLM_DETERMINISTIC_SAMPLING or model is None:
        return
    speculation = config.speculative_config
    plugins = entry_points(group="vllm.logits_processors")
    conflicts = {
        # The host would not know which rows are whose.
        "adaptive verification": speculation
        and speculation.enable_adaptive_verification,
        "watermarking": config.watermark_config is not None,
        "the Rust frontend": envs.VLLM_USE_RUST_FRONTEND,
        "diffusion models": model.is_diffusion,
        "custom logits processors": model.logits_processors,
        f"the installed logits processors {sorted(plugins.names)}": plugins,
        "--return-sampling-mask": model.return_sampling_mask,
        "batch-sharded sampling": config.parallel_config.enable_batch_sharded_sampling,
        f"the {current_platform.device_name} platform": not (
            current_platform.is_cuda() or current_platform.is_cpu()
        ),
    }
    if names := [name for name, present in conflicts.items() if present]:
        raise ValueError(
            f"VLLM_DETERMINISTIC_SAMPLING=1 cannot be used with {' or '.join(names)}: "
            "tokens would not be drawn by the contract."
        )


def require_flag(field: str) -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise VLLMValidationError(
            f"`{field}` needs an engine started with VLLM_DETERMINISTIC_SAMPLING=1.",
            parameter=named_in_errors(field),
        )


def named_in_errors(field: str) -> str | None:
    """To a Gonka node, an error that names `enforced_tokens` blames the executor."""
    return None if field.startswith("enforced_tokens") else field


def refuse_conflicts(field: str, conflicts: dict[str, object]) -> None:
    for name, present in conflicts.items():
        if present:
            raise VLLMValidationError(
                f"`{field}` cannot be used with {name}.",
                parameter=named_in_errors(field),
            )


def check_inference_id(seed: int | None, inference_id: str) -> None:
    try:
        derive_chain_bound_seed(seed or 0, inference_id)
    except ValueError as error:
        raise VLLMValidationError(f"{error}.") from None


def admit(
    params: "SamplingParams",
    prompt_token_ids: list[int] | None,
    has_embeds: bool,
    resumable: bool,
    config: "VllmConfig",
) -> None:
    """Check a request's resolved parameters, and give them the artifact's header."""
    if envs.VLLM_DETERMINISTIC_SAMPLING:
        check_ranges(params)
    check_logprobs_mode(params.logprobs_mode, params.num_logprobs is not None, config)
    if params.inference_id is None:
        return
    require_flag("inference_id")
    check_inference_id(params.seed, params.inference_id)
    refuse_conflicts(
        "inference_id",
        {
            f"`n` above {MAX_CHOICES}": params.n > MAX_CHOICES,
            "`trace_decode_token_ids`": params.trace_decode_token_ids,
            "prompt embeddings": has_embeds,
            "streaming input": resumable,
        },
    )
    check_some_token_is_allowed(params, config)
    assert prompt_token_ids is not None
    params._artifact_header = artifact_header(params, prompt_token_ids, config)


def check_logprobs_mode(mode: str | None, reports: bool, config: "VllmConfig") -> None:
    if mode not in (None, *get_args(RequestLogprobsMode)):
        raise VLLMValidationError(
            "`logprobs_mode` must be `raw_logprobs` or `processed_logprobs`.",
            parameter="logprobs_mode",
        )
    if reports and mode not in (None, config.model_config.logprobs_mode):
        require_flag("logprobs_mode")


def check_ranges(params: object) -> None:
    """Of SamplingParams, or of a request with the same names."""
    for field, (low, high) in _RANGES.items():
        value: Any = params
        for name in field.split("."):
            value = value and getattr(value, name, None)
        if value is not None and not low <= value <= high:
            raise VLLMValidationError(
                f"`{field}` must be between {low} and {high}.", parameter=field
            )


def check_some_token_is_allowed(params: "SamplingParams", config: "VllmConfig") -> None:
    """At the first position. With none, there is nothing to draw from."""
    if not params.allowed_token_ids:
        return
    # A grammar may stop before min_tokens, if it can do nothing else.
    must_go_on = params.min_tokens > 0 and params.structured_outputs is None
    words = params.bad_words_token_ids or ()
    bans = {
        "`min_tokens`, which bans stop tokens": params.all_stop_token_ids
        if must_go_on
        else (),
        "`bad_words`": [word[0] for word in words if len(word) == 1],
        "the model's masked tokens": config.model_config.masked_token_ids or (),
    }
    allowed = set(params.allowed_token_ids)
    if not allowed.difference(*bans.values()):
        causes = [name for name, ids in bans.items() if not allowed.isdisjoint(ids)]
        raise VLLMValidationError(
            f"Every id in `allowed_token_ids` is ruled out by {' and '.join(causes)}.",
            parameter="allowed_token_ids",
        )
