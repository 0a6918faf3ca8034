# SPDX-License-Identifier: Apache-2.0
"""Resolves a chat request as this server would, up to the first token."""

import copy
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.parser.abstract_parser import Parser
from vllm.renderers.chat_utils import ConversationMessage
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.header import artifact_header
from vllm.v1.engine import EngineCoreRequest


@dataclass(frozen=True)
class Rendered:
    chat: OpenAIServingChat
    request: ChatCompletionRequest
    conversation: list[ConversationMessage]
    engine_input: EngineInput
    lora: LoRARequest | None
    params: SamplingParams
    """As the chat route hands them to the engine."""
    resolved: EngineCoreRequest
    """As the engine runs it: with end-of-sequence ids and a grammar backend."""

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.resolved.prompt_token_ids or []

    @property
    def resolved_params(self) -> SamplingParams:
        assert self.resolved.sampling_params is not None
        return self.resolved.sampling_params

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return self.chat._effective_chat_template_kwargs(self.request)

    def header(self) -> dict[str, Any]:
        """The header that this server would put on its own answer."""
        params = copy.copy(self.resolved_params)
        params.inference_id, params.seed = self.request.inference_id, self.request.seed
        config = self.chat.engine_client.vllm_config
        header = artifact_header(params, self.prompt_token_ids, config)
        return label_header(header, self.request, self.chat)

    def new_parser(self) -> Parser | None:
        if self.chat.parser_cls is None:
            return None
        tokenizer = self.chat.renderer.get_tokenizer()
        return self.chat._make_parser(self.request, tokenizer, self.template_kwargs)


def label_header(
    header: dict[str, Any], request: ChatCompletionRequest, chat: OpenAIServingChat
) -> dict[str, Any]:
    """Add what the chat route knows and the engine does not."""
    setup = dict(header["setup"])
    if chat.parser_cls is not None and chat.parser_cls.tool_parser_cls is not None:
        setup["tool_parser"] = chat.parser_cls.tool_parser_cls.__name__
        if request.tools and (level := getattr(chat, "tool_strict_level", None)):
            setup["tool_strict_level"] = level
    return {**header, "model": request.model or header["model"], "setup": setup}


async def render(chat: OpenAIServingChat, request: ChatCompletionRequest) -> Rendered:
    """Raises what the chat route would answer with, for a request it refuses."""
    if error := await chat._check_model(request):
        raise _as_exception(error)
    # The prompt may never reach the engine, so the cache must not count it as sent.
    result = await chat.online_renderer.render_chat(request, skip_mm_cache=True)
    if isinstance(result, ErrorResponse):
        raise _as_exception(result)
    conversation, (engine_input,) = result

    asked = request.max_completion_tokens
    max_tokens = get_max_tokens(
        chat.model_config.max_model_len,
        request.max_tokens if asked is None else asked,
        chat._extract_prompt_len(engine_input),
        chat.default_sampling_params,
        chat.override_max_tokens,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
    )
    params = request.to_sampling_params(max_tokens, chat.default_sampling_params)
    params.inference_id = None
    lora = chat._maybe_get_adapters(request, supports_default_mm_loras=True)
    resolved = await chat.engine_client.input_processor.process_inputs_async(
        "validation",
        engine_input,
        copy.deepcopy(params),
        supported_tasks=("generate",),
        lora_request=lora,
    )
    return Rendered(chat, request, conversation, engine_input, lora, params, resolved)


def _as_exception(response: ErrorResponse) -> GracefulHTTPError:
    return GracefulHTTPError(response.error.message, HTTPStatus(response.error.code))
