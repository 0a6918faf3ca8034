# SPDX-License-Identifier: Apache-2.0
"""The chat route, for the validator. No other file calls upstream's private API."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from itertools import accumulate, pairwise
from typing import Any

import vllm.envs as envs
from vllm.entrypoints.openai.chat_completion.message_assembly import (
    assemble_chat_message_fields,
    get_echo_content,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.openai.validation.adapter import (
    ParserTimedOut,
    Rendered,
    Retelling,
    RouteAdapter,
    resolve,
)
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.chat.commitment import (
    commit_chat_request,
    has_remote_media,
)
from vllm.entrypoints.openai.validation.routes.chat.profile import chat_profile
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.exceptions import GracefulHTTPError
from vllm.parser.abstract_parser import Parser
from vllm.v1.deterministic.executing.admission import refuse_conflicts
from vllm.v1.deterministic.executing.header import artifact_header
from vllm.validation.wire.answer import Answer, Message, join_deltas, read_answer


def check_chat_request(request: ChatCompletionRequest, field: str) -> None:
    """The engine refuses most of these too, but by then a stream has said 200."""
    refuse_conflicts(
        field,
        {
            "`n` above 1": (request.n or 1) > 1,
            "beam search": request.use_beam_search,
            "`kv_transfer_params`": request.kv_transfer_params,
        },
    )


class ChatAdapter(RouteAdapter):
    name = "chat"

    def __init__(self, chat: OpenAIServingChat, tool_strict_level: str | None) -> None:
        self.chat = chat
        self.context = chat.model_config.max_model_len
        self._tool_strict_level = tool_strict_level

    def make_profile(self) -> Profile:
        return chat_profile(self.chat, self._tool_strict_level)

    def check_ready(self) -> None:
        self.chat._preflight()

    def read_request(self, fields: Any) -> ChatCompletionRequest:
        request = ChatCompletionRequest.model_validate(fields)
        check_chat_request(request, "inference_id")
        if request.enforced_tokens is not None or not request.messages:
            raise ValueError("it must have `messages`, and no `enforced_tokens`")
        return request

    def read_answer(self, response: Any) -> Answer:
        return read_answer(response)

    async def render_text(self, prompt: str) -> "RenderedChat":
        chat, message = self.chat, {"role": "user", "content": prompt}
        request = ChatCompletionRequest.model_validate({"messages": [message]})
        if chat.online_renderer.trust_request_chat_template:
            # The server may have no template, and leave it to each request.
            request.chat_template = "{{ messages[0].content }}"
        return await self.render(request)

    async def render(
        self, request: ChatCompletionRequest, model: str | None = None
    ) -> "RenderedChat":
        chat = self.chat
        request._commitment = commit_chat_request(request)
        served = request.model_copy(update={"model": model or request.model})
        if error := await chat._check_model(served):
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
        lora = chat._maybe_get_adapters(served, supports_default_mm_loras=True)
        resolved = await resolve(chat.engine_client, engine_input, params, lora)
        role = chat.get_chat_request_role(request)
        return RenderedChat(
            chat.engine_client,
            engine_input,
            lora,
            params,
            resolved,
            is_streamed=bool(request.stream),
            has_parser=chat.parser_cls is not None,
            role=role,
            echo=get_echo_content(conversation, role) if request.echo else "",
            uses_tools=bool(request.tools) or request.tool_choice != "none",
            has_remote_media=has_remote_media(request),
            hides_reasoning=not request.include_reasoning,
            adapter=self,
            request=request,
        )

    def label_header(
        self, header: dict[str, Any], request: ChatCompletionRequest
    ) -> dict[str, Any]:
        """Add what the chat route knows and the engine does not."""
        setup = header["setup"] | (request._commitment or {})
        parser_cls = self.chat.parser_cls
        if parser_cls is not None and parser_cls.tool_parser_cls is not None:
            setup["tool_parser"] = parser_cls.tool_parser_cls.__name__
            if request.tools and self._tool_strict_level:
                setup["tool_strict_level"] = self._tool_strict_level
        return {**header, "model": request.model or header["model"], "setup": setup}


@dataclass(frozen=True)
class RenderedChat(Rendered):
    adapter: ChatAdapter
    request: ChatCompletionRequest

    async def profile(self) -> Profile:
        return await self.adapter.profile()

    def header(self) -> dict[str, Any]:
        params = copy.copy(self.resolved_params)
        params.inference_id, params.seed = self.request.inference_id, self.request.seed
        header = artifact_header(params, self.prompt_token_ids, self.engine.vllm_config)
        return self.adapter.label_header(header, self.request)

    def generate_kwargs(self) -> dict[str, Any]:
        return self.adapter.chat._engine_reasoning_kwargs(
            self.request,
            self._new_parser(),
            self._template_kwargs(),
            self.prompt_token_ids,
        )

    def messages(
        self, retelling: Retelling, chunk_sizes: tuple[int, ...] | None
    ) -> Iterator[Message]:
        # A relay may have joined or split the chunks. No signature covers that.
        if self.is_streamed:
            for sizes in filter(None, (chunk_sizes, (1,) * len(retelling.tokens))):
                yield self._parse_stream(retelling, sizes)
        # Parsers swallow their timeouts. `regex` counts the whole process's CPU time.
        start = time.process_time()
        message = self._parse_whole(retelling)
        seconds = time.process_time() - start
        is_slow = seconds >= envs.VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS
        if is_slow and self.has_parser and self.uses_tools and not message.tool_calls:
            raise ParserTimedOut(message)
        yield message

    def finish_reason(self, stop_reason: str, message: Message) -> str:
        return resolve_finish_reason(
            stop_reason, self.request, bool(message.tool_calls)
        )

    def relabellings(self, stop_reason: str, message: Message) -> set[str]:
        # LiteLLM says `stop` for any reason that OpenAI lacks, such as `repetition`.
        labels = set() if stop_reason == "length" else {"stop"}
        return labels | {"tool_calls"} if message.tool_calls else labels

    def _parse_whole(self, retelling: Retelling) -> Message:
        chat, text = self.adapter.chat, "".join(retelling.texts)
        parsed: tuple[Any, Any, Any] = None, text, None
        if (parser := self._new_parser()) is not None:
            parser.set_prompt_token_ids(self.prompt_token_ids)
            parsed = parser.parse(
                text,
                self.request,
                enable_auto_tools=chat.enable_auto_tools,
                model_output_token_ids=retelling.tokens,
            )
        fields = assemble_chat_message_fields(
            self.request,
            *parsed,
            enable_auto_tools=chat.enable_auto_tools,
            parser_cls=chat.parser_cls,
        )
        calls = [call.model_dump() for call in fields.tool_calls]
        return join_deltas([{**fields._asdict(), "tool_calls": calls}], indexed=False)

    def _parse_stream(self, retelling: Retelling, sizes: tuple[int, ...]) -> Message:
        tokens, texts, stop_reason = retelling
        processor = ChatStreamProcessor(
            self.request,
            self._new_parser(),
            enable_auto_tools=self.adapter.chat.enable_auto_tools,
            parser_cls=self.adapter.chat.parser_cls,
        )
        deltas = []
        for start, end in pairwise(accumulate(filter(None, sizes), initial=0)):
            delta, _ = processor.step(
                "".join(texts[start:end]),
                tokens[start:end],
                (stop_reason or "length") if end == len(tokens) else None,
                self.prompt_token_ids,
            )
            if delta is not None:
                deltas.append(delta.model_dump())
        return join_deltas(deltas)

    def _template_kwargs(self) -> dict[str, Any]:
        return self.adapter.chat._effective_chat_template_kwargs(self.request)

    def _new_parser(self) -> Parser | None:
        chat = self.adapter.chat
        if chat.parser_cls is None:
            return None
        tokenizer = chat.renderer.get_tokenizer()
        return chat._make_parser(self.request, tokenizer, self._template_kwargs())


def _as_exception(response: ErrorResponse) -> GracefulHTTPError:
    return GracefulHTTPError(response.error.message, HTTPStatus(response.error.code))
