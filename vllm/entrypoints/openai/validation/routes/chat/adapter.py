# SPDX-License-Identifier: Apache-2.0
"""The chat route, for the validator."""

from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.message_assembly import (
    assemble_chat_message_fields,
    get_echo_content,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.openai.validation.rendered import Detokenized
from vllm.entrypoints.openai.validation.routes.adapter import (
    RenderedOnRoute,
    RouteAdapter,
    or_raise,
)
from vllm.entrypoints.openai.validation.routes.chat.profile import LazyProfile
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.parser.abstract_parser import Parser
from vllm.renderers.chat_utils import ConversationMessage
from vllm_verify.wire.message import Message, join_deltas
from vllm_verify.wire.routes import Route


class ChatAdapter(RouteAdapter):
    route, request_class = Route.CHAT, ChatCompletionRequest

    def __init__(self, chat: OpenAIServingChat, tool_strict_level: str | None) -> None:
        super().__init__(chat, LazyProfile(chat, tool_strict_level), tool_strict_level)
        self.chat, self.parser_class = chat, chat.parser_cls

    def conflicts(self, request: ChatCompletionRequest) -> dict[str, object]:
        return {"beam search": request.use_beam_search}

    def read_request(self, fields: Any) -> ChatCompletionRequest:
        request = super().read_request(fields)
        if request.enforced_tokens is not None or not request.messages:
            raise ValueError("it must have `messages`, and no `enforced_tokens`")
        return request

    async def render_text(self, prompt: str) -> "RenderedChat":
        chat, message = self.chat, {"role": "user", "content": prompt}
        request = ChatCompletionRequest.model_validate({"messages": [message]})
        if chat.renderer.chat_template_config.trust_request_chat_template:
            # The server may have no template, and leave it to each request.
            request.chat_template = "{{ messages[0].content }}"
        return await self.render(request)

    async def render(
        self, request: ChatCompletionRequest, model: str | None = None
    ) -> "RenderedChat":
        lora = await self.find_model(request, model, supports_default_mm_loras=True)
        # The prompt may never reach the engine, so the cache must not count it as sent.
        conversation, (engine_input,) = or_raise(
            await self.chat.online_renderer.render_chat(request, skip_mm_cache=True)
        )
        asked = request.max_completion_tokens
        params = self.sampling_params(
            request,
            engine_input,
            request.max_tokens if asked is None else asked,
            request.truncate_prompt_tokens,
        )
        role = self.chat.get_chat_request_role(request)
        return RenderedChat(
            **await self.common_fields(request, engine_input, params, lora),
            role=role,
            echo=get_echo_content(conversation, role) if request.echo else "",
            uses_tools=bool(request.tools) or request.tool_choice != "none",
            hides_reasoning=not request.include_reasoning,
            conversation=conversation,
        )


@dataclass(frozen=True, kw_only=True)
class RenderedChat(RenderedOnRoute):
    adapter: ChatAdapter
    request: ChatCompletionRequest
    conversation: list[ConversationMessage]

    def generate_kwargs(self) -> dict[str, Any]:
        return self.adapter.chat._engine_reasoning_kwargs(
            self.request,
            self.new_parser(),
            self.template_kwargs(),
            self.prompt_token_ids,
        )

    def finish_reason(self, stop_reason: str, message: Message) -> str:
        return resolve_finish_reason(
            stop_reason, self.request, bool(message.tool_calls)
        )

    def parse_whole(self, detokenized: Detokenized) -> Message:
        chat, text = self.adapter.chat, "".join(detokenized.texts)
        parsed: tuple[Any, Any, Any] = None, text, None
        if (parser := self.new_parser()) is not None:
            parser.set_prompt_token_ids(self.prompt_token_ids)
            parsed = parser.parse(
                text,
                self.request,
                enable_auto_tools=chat.enable_auto_tools,
                model_output_token_ids=detokenized.tokens,
            )
        fields = assemble_chat_message_fields(
            self.request,
            *parsed,
            enable_auto_tools=chat.enable_auto_tools,
            parser_cls=chat.parser_cls,
        )
        calls = [call.model_dump() for call in fields.tool_calls]
        return join_deltas([{**fields._asdict(), "tool_calls": calls}], indexed=False)

    def parse_stream(self, detokenized: Detokenized, sizes: tuple[int, ...]) -> Message:
        processor = ChatStreamProcessor(
            self.request,
            self.new_parser(),
            enable_auto_tools=self.adapter.chat.enable_auto_tools,
            parser_cls=self.adapter.chat.parser_cls,
        )
        deltas = []
        for step in detokenized.in_steps(sizes):
            delta, _ = processor.step(*step, self.prompt_token_ids)
            if delta is not None:
                deltas.append(delta.model_dump())
        return join_deltas(deltas)

    def template_kwargs(self) -> dict[str, Any]:
        renderer = self.adapter.chat.online_renderer
        return renderer.effective_chat_template_kwargs(self.request)

    def new_parser(self) -> Parser | None:
        chat = self.adapter.chat
        if chat.parser_cls is None:
            return None
        tokenizer = chat.renderer.get_tokenizer()
        return chat._make_parser(self.request, tokenizer, self.template_kwargs())
