# SPDX-License-Identifier: Apache-2.0
"""The responses handler, with `inference_id`. The artifact comes whole, at the end."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Request

from vllm.entrypoints.openai.responses.protocol import (
    ResponsesRequest,
    ResponsesResponse,
)
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.validation.routes.responses.adapter import ResponsesAdapter
from vllm.entrypoints.openai.validation.routes.stream import join_pieces
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.sampling_params import SamplingParams


class VerifiableResponses(OpenAIServingResponses):
    adapter: ResponsesAdapter

    async def create_responses(
        self, request: ResponsesRequest, raw_request: Request | None = None
    ) -> Any:
        refusal = await self.adapter.admit(
            request, request.is_include_output_logprobs()
        )
        return refusal or await super().create_responses(request, raw_request)

    def _generate_with_builtin_tools(self, **kwargs: Any) -> AsyncGenerator[Any, None]:  # type: ignore[override]
        steps = super()._generate_with_builtin_tools(**kwargs)
        if kwargs["sampling_params"].inference_id is None:
            return steps
        kwargs["context"].artifact_pieces = []
        return _keeping_pieces(steps)

    async def responses_full_generator(
        self,
        request: ResponsesRequest,
        sampling_params: SamplingParams,
        result_generator: Any,
        context: Any,
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ResponsesResponse:
        response = await super().responses_full_generator(
            request, sampling_params, result_generator, context, *args, **kwargs
        )
        if isinstance(response, ResponsesResponse) and request.inference_id is not None:
            if pieces := context.artifact_pieces:
                response.artifact = self.adapter.label_header(
                    join_pieces(pieces), request
                )
            # Upstream says `completed`, which no validator would believe.
            if context.last_output.outputs[0].finish_reason == "abort":
                response.status = "cancelled"
        return response


async def _keeping_pieces(
    steps: AsyncGenerator[Any, None],
) -> AsyncGenerator[Any, None]:
    async with aclosing(steps):
        async for context in steps:
            if piece := context.last_output.outputs[0].artifact:
                context.artifact_pieces.append(piece)
            yield context
