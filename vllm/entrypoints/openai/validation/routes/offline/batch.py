# SPDX-License-Identifier: Apache-2.0
"""Takes the outputs of `LLM.generate` down the validation path, as completions."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from vllm.entrypoints.openai.validation.profile import Profile, engine_fields
from vllm.entrypoints.openai.validation.rendered import Rendered, resolve
from vllm.entrypoints.openai.validation.routes.offline.engine import SteppedEngine
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.renderers.inputs.preprocess import prompt_to_seq
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.admission import require_flag
from vllm.validation.cases import read_contract_job
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.request import SAMPLING_FIELDS, Job
from vllm_verify.wire.routes import Route

_REQUEST_FIELDS = "inference_id", "seed", "n", "max_tokens", *SAMPLING_FIELDS
# Each holds its measurements until it is judged.
_AT_ONCE = 256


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
    jobs = [_job(*pair, out, options) for pair, out in zip(sent, outputs, strict=True)]
    validating = _validate_all(SteppedEngine(llm.llm_engine), lora, jobs, sent)
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
        return thread.submit(asyncio.run, validating).result()


async def _validate_all(
    engine: Any,
    lora: LoRARequest | None,
    jobs: list[Job],
    sent: list[tuple[EngineInput, SamplingParams]],
) -> list[ValidationResponse]:
    validator, slots = Validator(engine.vllm_config), asyncio.Semaphore(_AT_ONCE)
    own = Profile.of(engine_fields(engine) | {"template": {"reads_clock": False}})

    async def profile() -> Profile:
        return own

    async def render(prompt: EngineInput, request: SamplingParams) -> Rendered:
        one_choice: dict[str, Any] = {"n": 1, "inference_id": None}
        params = SamplingParams(**msgspec.structs.asdict(request) | one_choice)
        resolved = await resolve(engine, prompt, params, lora)
        assert resolved.sampling_params is not None
        room = engine.model_config.max_model_len - len(resolved.prompt_token_ids or ())
        params.max_tokens = min(resolved.sampling_params.max_tokens or 0, room)
        return Rendered(
            request=request,
            profile=profile,
            engine=engine,
            engine_input=prompt,
            lora=lora,
            params=params,
            resolved=resolved,
        )

    async def validate(job: Job, rendered: Rendered) -> ValidationResponse:
        async with slots:
            return await validator.validate(job, rendered)

    # All of them first, so that a bad one leaves nothing in the engine.
    renderings = [await render(*pair) for pair in sent]
    return await asyncio.gather(*map(validate, jobs, renderings))


def _job(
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
