# SPDX-License-Identifier: Apache-2.0
"""Answers a chat request with its `enforced_tokens`, from one prefill.

The engine only measures. Upstream's own output processor then gives out the tokens, so
the response is the one that decoding them would give.
"""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import vllm.envs as envs
from vllm.entrypoints.openai.validation.detokenizing import detokenize
from vllm.entrypoints.openai.validation.measuring import measurements_of, run_given
from vllm.entrypoints.openai.validation.routes.chat.adapter import RenderedChat
from vllm.entrypoints.openai.validation.routes.chat.fields import EnforcedTokens
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.v1.deterministic.params import LogprobsQuery, pad_ids
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.sample.measurements import ReportedLogprobs
from vllm_verify.verdicts import CheckFailed

_NO_ENDING = {
    **{"ignore_eos": True, "stop": [], "stop_token_ids": []},
    "repetition_detection": None,
}


def read_enforced(
    rendered: RenderedChat, enforced: EnforcedTokens
) -> tuple[list[int], np.ndarray]:
    """The tokens, and the ids to report beside each one's top logprobs."""
    config, params = rendered.engine.model_config, rendered.params
    tokens = [int(item.token) for item in enforced.tokens]
    top_ids = [list(map(int, item.top_tokens or ())) for item in enforced.tokens]
    if (
        max(max(ids, default=0) for ids in (tokens, *top_ids))
        >= config.get_vocab_size()
    ):
        raise VLLMValidationError(
            "`enforced_tokens` has an id outside the vocabulary.",
            parameter="enforced_tokens",
        )
    if len(tokens) > rendered.room:
        # With no `param`, which a Gonka node would hold against the executor.
        raise VLLMValidationError(
            f"`enforced_tokens` and the prompt exceed {config.max_model_len} tokens."
        )
    if params.logprob_token_ids:
        return tokens, np.tile(params.logprob_token_ids, (len(tokens), 1))
    # As with stock logprobs, no more than `top_logprobs` of them are reported.
    width = 0 if envs.VLLM_GONKA_WIRE else max(params.logprobs or 0, 0)
    return tokens, pad_ids(top_ids)[:, :width]


@dataclass
class EnforcedAnswer:
    rendered: RenderedChat
    tokens: list[int]
    stop_reason: str | None
    logprobs: LogprobsLists
    measured: RequestOutput

    @classmethod
    async def measure(
        cls,
        validator: Validator,
        rendered: RenderedChat,
        tokens: list[int],
        listed: np.ndarray,
    ) -> Self:
        count, params, config = (
            len(tokens),
            rendered.params,
            rendered.engine.model_config,
        )
        limits: dict[str, Any] = {
            "max_tokens": count,
            "min_tokens": min(params.min_tokens, count),
        }
        detokenized = await validator.off_loop(detokenize, rendered, tokens)
        stop_reason = detokenized.stop_reason
        if len(detokenized.tokens) < count:
            limits, stop_reason = limits | _NO_ENDING, None
        rendered = await rendered.with_sampling(limits)

        num_top = config.get_vocab_size() if params.logprobs == -1 else params.logprobs
        query = LogprobsQuery(
            params.logprobs_mode or config.logprobs_mode, num_top or 0
        )
        decode = await validator.distrusts_prefills()
        while True:
            measured = await run_given(rendered, tokens, listed, decode, logprobs=query)
            try:
                packed = measurements_of(measured, count)
                break
            except CheckFailed as failure:
                if rendered.params.structured_outputs is None:
                    raise GenerationError(failure.detail) from None
                # The grammar has rejected a token.
                rendered = await rendered.with_sampling({"structured_outputs": None})
        reported = ReportedLogprobs.unpack(packed, query.num_top)
        if params.logprob_token_ids:  # As in stock vLLM, they replace the top ones.
            reported = reported._replace(top_ids=listed[:, :0], top=reported.top[:, :0])
        elif (listed >= 0).any():  # The front end would cut the longer lists.
            rendered.request.top_logprobs = rendered.resolved_params.logprobs = -1
        logprobs = _as_lists(tokens, listed, reported)
        return cls(rendered, tokens, stop_reason, logprobs, measured)

    async def outputs(self) -> AsyncGenerator[RequestOutput, None]:
        rendered, request = self.rendered, self.rendered.resolved
        request.external_req_id = request.request_id
        processor = OutputProcessor(
            rendered.engine.renderer.tokenizer, collect_stats=False
        )
        model = rendered.engine.model_config
        prompt = extract_prompt_components(model, rendered.engine_input)
        processor.add_request(request, prompt.text)
        for index in range(len(self.tokens)):
            logprobs = self.logprobs.slice_request(index, 1)
            for output in processor.process_outputs(
                [self._step(index)],
                packed_logprobs=logprobs._replace(cu_num_generated_tokens=[0]),
            ).request_outputs:
                assert isinstance(output, RequestOutput)
                self._add_prompts_share(output)
                yield output
            await asyncio.sleep(0)  # Nothing else here lets other requests run.

    def _step(self, index: int) -> EngineCoreOutput:
        params, token = self.rendered.resolved_params, self.tokens[index]
        step = EngineCoreOutput(self.rendered.resolved.request_id, [token])
        if index < len(self.tokens) - 1:
            return step
        step.routed_experts = self.measured.outputs[0].routed_experts
        if token == params.eos_token_id:
            step.finish_reason = FinishReason.STOP
        elif token in (params.stop_token_ids or ()):
            step.finish_reason, step.stop_reason = FinishReason.STOP, token
        elif self.stop_reason == "repetition":
            step.finish_reason = FinishReason.REPETITION
        else:  # The processor finds a stop string itself.
            step.finish_reason = FinishReason.LENGTH
        return step

    def _add_prompts_share(self, output: RequestOutput) -> None:
        output.num_cached_tokens = self.measured.num_cached_tokens
        if (scored := self.measured.prompt_logprobs) is not None:
            output.prompt_logprobs = scored[: len(self.rendered.prompt_token_ids)]


def _as_lists(
    tokens: list[int], listed: np.ndarray, reported: ReportedLogprobs
) -> LogprobsLists:
    """The token, the top ones, and then those that were asked for."""
    # The front end drops repeats, so the token itself pads a row.
    token, is_asked = np.array(tokens)[:, None], listed >= 0
    asked = reported.listed[:, : listed.shape[1]]
    ids = token, reported.top_ids, np.where(is_asked, listed, token)
    values = reported.token, reported.top, np.where(is_asked, asked, reported.token)
    ranks = reported.rank[:, 0].astype(np.int64)
    return LogprobsLists(np.hstack(ids).astype(np.int64), np.hstack(values), ranks)
