# SPDX-License-Identifier: Apache-2.0
"""As much of an EngineClient as a validation uses, over the engine of an `LLM`."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine


class SteppedEngine:
    """Requests share its steps, so they are measured as one batch."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self.vllm_config, self.model_config = engine.vllm_config, engine.model_config
        self.renderer, self.input_processor = engine.renderer, engine.input_processor
        self._waiting: dict[str, asyncio.Future[Any]] = {}
        self._stepper: asyncio.Task[None] | None = None

    async def generate(
        self, prompt: Any, params: SamplingParams, request_id: str, **kwargs: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        self._engine.add_request(request_id, prompt, params, **kwargs)
        result = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_all())
        yield await result

    async def _step_all(self) -> None:
        try:
            while self._waiting:
                for output in self._engine.step():
                    if output.finished:
                        self._waiting.pop(output.request_id).set_result(output)
                await asyncio.sleep(0)
        except Exception as error:
            while self._waiting:
                self._waiting.popitem()[1].set_exception(error)
