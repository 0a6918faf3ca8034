# SPDX-License-Identifier: Apache-2.0
"""Gonka's calling convention: a chat request that carries `enforced_tokens`."""

from typing import Any

from vllm.entrypoints.openai.validation.binding import retell
from vllm.entrypoints.openai.validation.case import (
    SAMPLING_FIELDS,
    Case,
    read_request,
)
from vllm.entrypoints.openai.validation.chat_fields import EnforcedTokens
from vllm.entrypoints.openai.validation.protocol import ValidationResponse
from vllm.entrypoints.openai.validation.rendering import Rendered
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.exceptions import VLLMValidationError
from vllm.v1.deterministic.params import GivenTokens, Purpose, pad_ids
from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_0,
    CONTRACT_1_1,
    TAIL,
    decimal_text,
)

_REQUEST_FIELDS = {
    *SAMPLING_FIELDS,
    *("inference_id", "seed", "model", "max_tokens", "max_completion_tokens"),
}


def repeat_overrides(rendered: Rendered, enforced: EnforcedTokens) -> dict[str, Any]:
    """The SamplingParams fields that make the engine give exactly these tokens."""
    model_config = rendered.chat.model_config
    tokens = [int(item.token) for item in enforced.tokens]
    top_ids = [[int(t) for t in item.top_tokens or ()] for item in enforced.tokens]
    if max(max(ids, default=0) for ids in (tokens, *top_ids)) >= (
        model_config.get_vocab_size()
    ):
        raise _refusal("has an id outside the vocabulary")
    if len(rendered.prompt_token_ids) + len(tokens) > model_config.max_model_len:
        raise _refusal(f"and the prompt exceed {model_config.max_model_len} tokens")

    # As with stock logprobs, no more than `top_logprobs` of them are reported.
    width = max(rendered.params.logprobs or 0, 0)
    listed = pad_ids(top_ids)
    overrides: dict[str, Any] = {
        "_given_tokens": GivenTokens(Purpose.REPEAT, tokens, listed[:, : width or 1]),
        "max_tokens": len(tokens),
        "min_tokens": min(rendered.params.min_tokens, len(tokens)),
    }
    if len(retell(rendered, tokens).texts) < len(tokens):
        overrides.update(
            ignore_eos=True, stop=[], stop_token_ids=[], repetition_detection=None
        )
    return overrides


def wants_validation(rendered: Rendered, enforced: EnforcedTokens) -> bool:
    has_logprobs = any(item.logprobs is not None for item in enforced.tokens)
    return has_logprobs and rendered.request.inference_id is not None


async def validate_enforced(
    validator: Validator, rendered: Rendered, enforced: EnforcedTokens
) -> ValidationResponse:
    header = rendered.header()
    request = read_request(rendered.request.model_dump(include=_REQUEST_FIELDS))
    positions = await validator.off_loop(_positions, enforced)
    usage = {
        "prompt_tokens": len(rendered.prompt_token_ids),
        "completion_tokens": len(positions),
    }

    async def validate_as(version: str) -> ValidationResponse:
        artifact = {**header, "contract_version": version, "positions": positions}
        choice = {"artifact": artifact, "finish_reason": "stop"}
        case = Case(request, {"choices": [choice], "usage": usage})
        return await validator.validate(case, rendered, bind=False)

    version = enforced.contract_version or header["contract_version"]
    result = await validate_as(version)
    # With no version named and no tail in sight, the executor may be one of
    # Gonka's, which know only 1.0.0.
    if (
        result.verdict is not Verdict.HONEST
        and enforced.contract_version is None
        and version == CONTRACT_1_1
        and not any(TAIL in position["logprobs"] for position in positions)
    ):
        older = await validate_as(CONTRACT_1_0)
        if older.verdict is Verdict.HONEST or result.verdict is Verdict.FRAUD:
            result = older
    result.digest = None  # There is no delivered text for it to cover.
    validator.metrics.record(result)
    return result


def _positions(enforced: EnforcedTokens) -> list[dict[str, Any]]:
    return [
        {
            "token": item.token,
            "logprobs": {k: decimal_text(v) for k, v in (item.logprobs or {}).items()},
        }
        for item in enforced.tokens
    ]


def _refusal(problem: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"`enforced_tokens` {problem}.", parameter="enforced_tokens"
    )
