# SPDX-License-Identifier: Apache-2.0
"""Anthropic's route, for the validator. vLLM serves it as a chat."""

from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.validation.adapter import Rendered, RouteAdapter
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.chat.adapter import ChatAdapter
from vllm_verify.wire.routes import Route


class MessagesAdapter(RouteAdapter):
    route = Route.MESSAGES

    def __init__(self, handler: AnthropicServingMessages, chat: ChatAdapter) -> None:
        self._handler, self._chat, self.context = handler, chat, chat.context

    async def profile(self) -> Profile:
        return await self._chat.profile()

    def check_ready(self) -> None:
        self._chat.check_ready()

    def read_request(self, fields: Any) -> AnthropicMessagesRequest:
        return AnthropicMessagesRequest.model_validate(fields)

    async def render(
        self, request: AnthropicMessagesRequest, model: str | None = None
    ) -> Rendered:
        handler = self._handler
        effort = await handler.disabled_thinking_effort_resolver.resolve_for(request)
        chat = handler.to_chat_completion_request(
            request,
            merge_inline_system=handler._merge_inline_system,
            disabled_thinking_effort=effort,
        )
        return await self._chat.render(chat, model)
