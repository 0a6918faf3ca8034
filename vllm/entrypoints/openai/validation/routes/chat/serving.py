# SPDX-License-Identifier: Apache-2.0
"""The chat handler, with `inference_id` and `enforced_tokens`."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import Request

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.chat.adapter import (
    ChatAdapter,
    check_chat_request,
)
from vllm.entrypoints.openai.validation.routes.chat.commitment import (
    commit_chat_request,
)
from vllm.entrypoints.openai.validation.routes.chat.enforced import (
    repeat_overrides,
    validate_enforced,
    wants_validation,
)
from vllm.entrypoints.openai.validation.routes.chat.fields import EnforcedTokens
from vllm.entrypoints.openai.validation.routes.chat.stream import ArtifactStream
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import GenerationError
from vllm.outputs import RequestOutput
from vllm.v1.deterministic.executing.admission import (
    check_inference_id,
    check_ranges,
    check_some_token_is_allowed,
    refuse_conflicts,
    require_flag,
)

ChatResult = AsyncGenerator[str, None] | ChatCompletionResponse | ErrorResponse


class VerifiableChat(OpenAIServingChat):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.adapter = ChatAdapter(self, kwargs.get("tool_strict_level"))
        self.validator = Validator(self.engine_client.vllm_config)
        self.validator.start_self_check(self.adapter)

    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Request | None = None
    ) -> ChatResult:
        for field in ("inference_id", "enforced_tokens"):
            if getattr(request, field) is not None:
                require_flag(field)
                check_chat_request(request, field)
        if request.profile is not None:
            profile = await self.adapter.profile()
            if request.profile != profile.sha256:
                return self._refuse_pin(profile)
        if request.inference_id is not None:
            check_inference_id(request.seed, request.inference_id)
            request._commitment = commit_chat_request(request)
            if request.stream:
                await self._refuse_before_streaming(request)
        if request.enforced_tokens is not None and request.messages:
            return await self._enforce(request, request.enforced_tokens, raw_request)
        return await super().create_chat_completion(request, raw_request)

    async def _refuse_before_streaming(self, request: ChatCompletionRequest) -> None:
        """The engine would refuse too, but by then a stream has said 200."""
        check_ranges(request)
        if request.allowed_token_ids:
            rendered = await self.adapter.render(request.model_copy(deep=True))
            config = self.engine_client.vllm_config
            check_some_token_is_allowed(rendered.resolved_params, config)

    def _refuse_pin(self, own: Profile) -> ErrorResponse:
        refusal = self.create_error_response(
            own.not_pinned,
            "ConflictError",
            HTTPStatus.CONFLICT,
            param="profile",
        )
        return refusal.model_copy(update={"profile": own.model_dump()})

    async def _enforce(
        self,
        request: ChatCompletionRequest,
        enforced: EnforcedTokens,
        raw_request: Request | None,
    ) -> ChatResult:
        # A copy, because rendering may adjust the request.
        plain = request.model_copy(update={"enforced_tokens": None})
        rendered = await self.adapter.render(plain.model_copy(deep=True))
        overrides = await self.validator.off_loop(repeat_overrides, rendered, enforced)
        validation = None
        if wants_validation(rendered, enforced):
            refuse_conflicts("enforced_tokens.logprobs", {"`stream`": request.stream})
            async with self.validator.slots.hold():
                validation = await validate_enforced(self.validator, rendered, enforced)

        async def repeat(**more: Any) -> ChatResult:
            copy = plain.model_copy(deep=True, update={"inference_id": None})
            copy._param_overrides = {**overrides, **more}
            return await OpenAIServingChat.create_chat_completion(
                self, copy, raw_request
            )

        try:
            response = await repeat()
        except GenerationError:
            if rendered.params.structured_outputs is None:
                raise
            response = await repeat(structured_outputs=None)  # The grammar said no.
        if isinstance(response, ChatCompletionResponse):
            response.validation = validation
        return response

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
        options = request.stream_options
        stream = ArtifactStream(
            partial(self.adapter.label_header, request=request),
            as_json=request._positions_as_json,
            has_usage=self.enable_force_include_usage
            or bool(options and options.include_usage),
        )
        results = stream.collect(result_generator)
        return stream.attach(stock(request, results, *args, **kwargs))
