# SPDX-License-Identifier: Apache-2.0
"""Has this server's engine measure someone else's answer."""

from typing import Any

import numpy as np

from vllm.entrypoints.openai.validation.rendered import Rendered, own_copy
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.utils import random_uuid
from vllm.v1.deterministic.measuring.thinking import forced_ids
from vllm.v1.deterministic.params import GivenTokens, LogprobsQuery
from vllm.v1.sample.measurements import Measurements, unpack_lists
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import CheckFailed, Reason


def needs_decode(rendered: Rendered) -> bool:
    """Whether a prefill could not reproduce the executor's logits."""
    config = rendered.engine.vllm_config
    return (
        rendered.engine_input["type"] != "token"
        # This computes only the rows that are sampled.
        or config.cache_config.kv_sharing_fast_prefill
        # These attend in one way to a prompt, and in another to an answer.
        or "HrmTextForCausalLM" in config.model_config.architectures
        or bool(config.model_config.rswa_window)
        or "prefix_lm_len" in (rendered.params.extra_args or {})
    )


async def measure_answer(
    rendered: Rendered, tokens: list[int], listed: np.ndarray, decode: bool = False
) -> Measurements:
    """Any negative id in `listed` is padding. `decode` forces the tokens one by one,
    even where one prefill would do."""
    result = await run_given(rendered, tokens, listed, decode)
    return Measurements.unpack(measurements_of(result, len(tokens)))


async def measure_lists(
    rendered: Rendered, tokens: list[int], listed: np.ndarray, decode: bool
) -> Lists:
    """The same, for an answer with no artifact."""
    result = await run_given(rendered, tokens, listed, decode, bare=True)
    return unpack_lists(measurements_of(result, len(tokens)))


async def run_given(
    rendered: Rendered,
    tokens: list[int],
    listed: np.ndarray,
    decode: bool,
    bare: bool = False,
    logprobs: LogprobsQuery | None = None,
) -> RequestOutput:
    params = own_copy(rendered.params)
    prompt: Any = rendered.engine_input
    params.output_kind = RequestOutputKind.FINAL_ONLY
    params.logprobs = params.logprob_token_ids = None
    if logprobs is None or params.prompt_logprobs is None:
        params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
    params.detokenize = params.prompt_logprobs is not None
    params.stop, params.repetition_detection = [], None
    for name in "kv_transfer_params", "ec_transfer_params":  # They are the executor's.
        (params.extra_args or {}).pop(name, None)

    given = params._given_tokens = GivenTokens(
        tokens, listed.astype(np.int32, copy=False), bare=bare, logprobs=logprobs
    )
    if decode or needs_decode(rendered):
        params.max_tokens = max(len(tokens), params.min_tokens)
    else:
        given.in_prefill, given.min_tokens = True, params.min_tokens
        given.forced = forced_ids(
            rendered.prompt_token_ids,
            tokens,
            params.thinking_token_budget,
            rendered.engine.vllm_config.reasoning_config,
        )
        params.max_tokens, params.min_tokens = 1, 0
        params.thinking_token_budget = None
        # Without the last token, so that an answer that fills the context fits.
        prompt = {**prompt, "prompt_token_ids": rendered.prompt_token_ids + tokens[:-1]}

    async for result in rendered.engine.generate(
        prompt,
        params,
        f"validate-{random_uuid()}",
        lora_request=rendered.lora,
        **rendered.generate_kwargs(),
    ):
        final = result
    return final


def measurements_of(result: RequestOutput, num_tokens: int) -> np.ndarray:
    """A row for each token, which begins with that token's logprob."""
    if (packed := result.outputs[0].measurements) is None:
        raise CheckFailed(
            Reason.VALIDATOR_ERROR, "The engine returned no measurements."
        )
    packed = packed[:num_tokens]
    count = len(packed)
    if np.isnan(packed[:, 0]).any():
        raise CheckFailed(
            Reason.VALIDATOR_ERROR, "This server's logits are not numbers."
        )
    if count < num_tokens and packed[-1, 0] == -np.inf:
        raise CheckFailed(
            Reason.TOKEN_NOT_ALLOWED,
            f"The request's grammar does not allow the token at position {count - 1}.",
        )
    if count < num_tokens:
        raise CheckFailed(
            Reason.VALIDATOR_ERROR, f"The engine stopped after {count} positions."
        )
    return packed
