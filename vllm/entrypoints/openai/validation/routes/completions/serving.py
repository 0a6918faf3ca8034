# SPDX-License-Identifier: Apache-2.0
"""The completions handler, with `inference_id`."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Any

import orjson
from fastapi import Request

from vllm.entrypoints.openai.completion.protocol import (
    CompletionRequest,
    CompletionResponse,
)
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.validation.routes.completions.adapter import (
    CompletionAdapter,
)
from vllm.entrypoints.openai.validation.routes.guard import refuse_fields
from vllm.entrypoints.openai.validation.routes.stream import ArtifactStream
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.inputs import EngineInput
from vllm.outputs import RequestOutput
from vllm_verify.wire.routes import Route


class VerifiableCompletion(OpenAIServingCompletion):
    adapter: CompletionAdapter

    async def create_completion(
        self, request: CompletionRequest, raw_request: Request | None = None
    ) -> AsyncGenerator[str, None] | CompletionResponse | ErrorResponse:
        refuse_fields(request.model_extra, Route.COMPLETIONS)  # A batch has no guard.
        refusal = await self.adapter.admit(request, request.logprobs is not None)
        return refusal or await super().create_completion(request, raw_request)

    def request_output_to_completion_response(
        self,
        final_res_batch: list[RequestOutput],
        request: CompletionRequest,
        *args: Any,
        **kwargs: Any,
    ) -> CompletionResponse:
        response = super().request_output_to_completion_response(
            final_res_batch, request, *args, **kwargs
        )
        outputs = (output for result in final_res_batch for output in result.outputs)
        for choice, output in zip(response.choices, outputs, strict=True):
            if output.artifact is not None:
                choice.artifact = self.adapter.label_header(output.artifact, request)
        return response

    def completion_stream_generator(
        self,
        request: CompletionRequest,
        engine_inputs: list[EngineInput],
        result_generator: AsyncIterator[tuple[int, RequestOutput]],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[str, None]:
        stock = partial(super().completion_stream_generator, request, engine_inputs)
        if request.inference_id is None:
            return stock(result_generator, *args, **kwargs)
        label = partial(self.adapter.label_header, request=request)
        stream = ArtifactStream(request, label, self.enable_force_include_usage)
        events = stock(stream.collect(result_generator), *args, **kwargs)
        return (_with_piece(event, stream) async for event in events)


def _with_piece(event: str, stream: ArtifactStream) -> str:
    """Upstream's generator gives text, so a chunk is decoded again."""
    data = event.removeprefix("data: ")
    chunk = orjson.loads(data) if data.startswith("{") else {}
    for choice in chunk.get("choices", ()):
        is_last = choice.get("finish_reason") is not None
        if choice["text"] or is_last:
            piece, offset, usage = stream.take(choice["index"], is_last)
            if piece is not None:
                choice |= {"artifact": piece, "artifact_offset": offset}
            if usage is not None:
                chunk["usage"] = usage
            return f"data: {orjson.dumps(chunk).decode()}\n\n"
    return event
