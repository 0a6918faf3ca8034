# SPDX-License-Identifier: Apache-2.0
"""Takes the outputs of `LLM.generate` down the validation path, as completions."""

import asyncio
import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec

from vllm.entrypoints.openai.validation.adapter import Rendered, resolve
from vllm.entrypoints.openai.validation.profile import Profile, engine_fields
from vllm.entrypoints.openai.validation.routes.offline.engine import SteppedEngine
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.renderers.inputs.preprocess import prompt_to_seq
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.admission import require_flag
from vllm.v1.deterministic.executing.header import artifact_header
from vllm.validation.cases import read_contract_job
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.request import SAMPLING_FIELDS, Job
from vllm_verify.wire.routes import Route

_REQUEST_FIELDS = "inference_id", "seed", "n", "max_tokens", *SAMPLING_FIELDS
# Each holds its measurements until it is judged.
_AT_ONCE = 256


@dataclass(frozen=True)
class RenderedPrompt(Rendered):
    sent: SamplingParams
    own_profile: Profile

    async def profile(self) -> Profile:
        return self.own_profile

    def header(self) -> dict[str, Any]:
        params = copy.copy(self.resolved_params)
        params.inference_id, params.seed = self.sent.inference_id, self.sent.seed
        return artifact_header(params, self.prompt_token_ids, self.engine.vllm_config)


def validate_batch(
    llm: Any,
    prompts: Any,
    sampling_params: SamplingParams | Sequence[SamplingParams],
    outputs: Sequence[RequestOutput],
    lora: LoRARequest | None,
    options: dict[str, Any],
) -> list[ValidationResponse]:
    require_flag("validate")
    inputs = llm._preprocess_cmpl(prompt_to_seq(prompts))
    if isinstance(sampling_params, SamplingParams):
        sampling_params = [sampling_params] * len(inputs)
    if not len(inputs) == len(sampling_params) == len(outputs):
        raise ValueError("Give one output, and one SamplingParams, for each prompt.")
    if llm.llm_engine.has_unfinished_requests():
        raise ValueError("Wait for the enqueued requests before validating.")
    sent = list(zip(inputs, sampling_params, strict=True))
    jobs = [_case(*pair, out, options) for pair, out in zip(sent, outputs, strict=True)]
    batch = _Batch(SteppedEngine(llm.llm_engine), lora)
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
        return thread.submit(asyncio.run, batch.validate(jobs, sent)).result()


class _Batch:
    def __init__(self, engine: Any, lora: LoRARequest | None) -> None:
        self._engine, self._lora = engine, lora
        self._validator = Validator(engine.vllm_config)
        no_template = {"template": {"reads_clock": False}}
        self._profile = Profile.of(engine_fields(engine) | no_template)

    async def validate(
        self, jobs: list[Job], sent: list[tuple[EngineInput, SamplingParams]]
    ) -> list[ValidationResponse]:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def validate(job: Job, rendered: Rendered) -> ValidationResponse:
            async with slots:
                return await self._validator.validate(job, rendered)

        # All of them first, so that a bad one leaves nothing in the engine.
        renderings = [await self._render(*pair) for pair in sent]
        return await asyncio.gather(*map(validate, jobs, renderings))

    async def _render(self, prompt: EngineInput, sent: SamplingParams) -> Rendered:
        one_choice: dict[str, Any] = {"n": 1, "inference_id": None}
        params = SamplingParams(**msgspec.structs.asdict(sent) | one_choice)
        resolved = await resolve(self._engine, prompt, params, self._lora)
        assert resolved.sampling_params is not None
        params.max_tokens = min(
            resolved.sampling_params.max_tokens or 0,
            self._engine.model_config.max_model_len
            - len(resolved.prompt_token_ids or ()),
        )
        return RenderedPrompt(
            *(self._engine, prompt, self._lora, params, resolved),
            is_streamed=False,
            has_parser=False,
            role="assistant",
            echo="",
            uses_tools=False,
            has_remote_media=False,
            hides_reasoning=False,
            sent=sent,
            own_profile=self._profile,
        )


def _case(
    prompt: Any, params: SamplingParams, output: RequestOutput, options: dict[str, Any]
) -> Job:
    request = {name: getattr(params, name) for name in _REQUEST_FIELDS}
    choices = [
        {
            "index": choice.index,
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "token_ids": list(choice.token_ids),
            "artifact": choice.artifact,
        }
        for choice in output.outputs
    ]
    usage = {
        "prompt_tokens": len(output.prompt_token_ids or ()),
        "completion_tokens": sum(len(choice.token_ids) for choice in output.outputs),
    }
    body = {
        "request": request | {"prompt": prompt.get("prompt_token_ids")},
        "response": {
            "choices": choices,
            "usage": usage,
            "prompt_token_ids": output.prompt_token_ids,
        },
    }
    return read_contract_job(body | options, Route.COMPLETIONS)
