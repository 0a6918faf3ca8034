# SPDX-License-Identifier: Apache-2.0
"""The chat handler, with `inference_id` and `enforced_tokens`."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Any

from fastapi import Request

import vllm.envs as envs
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.openai.chat_completion.serving import (
    OpenAIServingChat,
    RequestResponseMetadata,
    _get_mm_token_counts,
)
from vllm.entrypoints.openai.validation.routes.chat.adapter import ChatAdapter
from vllm.entrypoints.openai.validation.routes.chat.enforced import validate_enforced
from vllm.entrypoints.openai.validation.routes.chat.enforced_answer import (
    EnforcedAnswer,
    read_enforced,
)
from vllm.entrypoints.openai.validation.routes.chat.fields import EnforcedTokens
from vllm.entrypoints.openai.validation.routes.chat.stream import attach_pieces
from vllm.entrypoints.openai.validation.routes.stream import ArtifactStream
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.outputs import RequestOutput
from vllm.v1.deterministic.executing.admission import refuse_conflicts, require_flag

ChatResult = AsyncGenerator[str, None] | ChatCompletionResponse | ErrorResponse


class VerifiableChat(OpenAIServingChat):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.adapter = ChatAdapter(self, kwargs.get("tool_strict_level"))
        config = self.engine_client.vllm_config
        self.validator = Validator(config, self.adapter.render_text)
        if envs.VLLM_GONKA_WIRE:
            self._get_decoded_token = _bare_id  # type: ignore[method-assign]

    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Request | None = None
    ) -> ChatResult:
        if request.enforced_tokens is not None:
            require_flag("enforced_tokens")
            several = {"`n` above 1": (request.n or 1) > 1}
            refuse_conflicts(
                "enforced_tokens", several | self.adapter.conflicts(request)
            )
        if refusal := await self.adapter.admit(request, bool(request.logprobs)):
            return refusal
        if request.enforced_tokens is not None and request.messages:
            return await self._enforce(request, request.enforced_tokens, raw_request)
        return await super().create_chat_completion(request, raw_request)

    async def _enforce(
        self,
        request: ChatCompletionRequest,
        enforced: EnforcedTokens,
        raw_request: Request | None,
    ) -> ChatResult:
        self._preflight()
        rendered = await self.adapter.render(
            request.model_copy(update={"enforced_tokens": None})
        )
        given = await self.validator.off_loop(read_enforced, rendered, enforced)
        validation = None
        has_logprobs = any(item.logprobs is not None for item in enforced.tokens)
        if has_logprobs and request.inference_id is not None:
            refuse_conflicts("enforced_tokens.logprobs", {"`stream`": request.stream})
            async with self.validator.slots.hold():
                validation = await validate_enforced(self.validator, rendered, enforced)
        answer = await EnforcedAnswer.measure(self.validator, rendered, *given)
        response = await self._deliver(answer, raw_request)
        if isinstance(response, ChatCompletionResponse):
            response.validation = validation
        return response

    async def _deliver(
        self, answer: EnforcedAnswer, raw_request: Request | None
    ) -> ChatResult:
        rendered = answer.rendered
        request = rendered.request.model_copy(update={"inference_id": None})
        request_id = (
            f"chatcmpl-{self._base_request_id(raw_request, request.request_id)}"
        )
        metadata = RequestResponseMetadata(request_id=request_id)
        if raw_request:
            raw_request.state.request_metadata = metadata
        arguments = (
            *(request, answer.outputs(), request_id),
            *(self.models.model_name(rendered.lora), rendered.conversation),
            *(self.renderer.get_tokenizer(), metadata),
        )
        media = _get_mm_token_counts(rendered.engine_input)
        if request.stream:
            kwargs = rendered.template_kwargs()
            return self.chat_completion_stream_generator(*arguments, kwargs, media)
        parser = rendered.new_parser()
        return await self.chat_completion_full_generator(*arguments, parser, media)

    async def chat_completion_full_generator(
        self,
        request: ChatCompletionRequest,
        result_generator: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ChatCompletionResponse:
        response = await super().chat_completion_full_generator(
            request, result_generator, *args, **kwargs
        )
        if isinstance(response, ChatCompletionResponse):
            for choice in response.choices:
                if choice.artifact is not None:
                    choice.artifact = self.adapter.label_header(
                        choice.artifact, request
                    )
        return response

    def chat_completion_stream_generator_raw(
        self,
        request: ChatCompletionRequest,
        result_generator: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]:
        stock = super().chat_completion_stream_generator_raw
        if request.inference_id is None:
            return stock(request, result_generator, *args, **kwargs)
        label = partial(self.adapter.label_header, request=request)
        stream = ArtifactStream(request, label, self.enable_force_include_usage)
        chunks = stock(request, stream.collect(result_generator), *args, **kwargs)
        return attach_pieces(stream, chunks, request._positions_as_json)


def _bare_id(logprob: Any, token_id: int, *args: Any, **kwargs: Any) -> str:
    """Whatever the request asks for: a node takes any other form for a bad answer."""
    return str(token_id)
