# SPDX-License-Identifier: Apache-2.0
"""Anthropic's route, for the validator. vLLM serves it as a chat."""

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.entrypoints.openai.validation.routes.adapter import RouteAdapter
from vllm.entrypoints.openai.validation.routes.chat.adapter import ChatAdapter
from vllm_verify.wire.routes import Route


class MessagesAdapter(RouteAdapter):
    route, request_class = Route.MESSAGES, AnthropicMessagesRequest

    def __init__(self, handler: AnthropicServingMessages, chat: ChatAdapter) -> None:
        super().__init__(handler, chat.profile)
        self._chat = chat

    async def render(
        self, request: AnthropicMessagesRequest, model: str | None = None
    ) -> Rendered:
        handler = self.handler
        effort = await handler.disabled_thinking_effort_resolver.resolve_for(request)
        chat = handler.to_chat_completion_request(
            request,
            merge_inline_system=handler._merge_inline_system,
            disabled_thinking_effort=effort,
        )
        return await self._chat.render(chat, model)
