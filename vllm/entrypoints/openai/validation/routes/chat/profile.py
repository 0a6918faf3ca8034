# SPDX-License-Identifier: Apache-2.0
"""What the chat route adds to a server's profile."""

import asyncio
from typing import Any

import vllm.envs as envs
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.validation.profile import Profile, engine_fields, hash_json
from vllm.renderers.hf import HfRenderer


class LazyProfile:
    """Making it hashes the tokenizer, which can take a second."""

    def __init__(self, chat: OpenAIServingChat, tool_strict_level: str | None) -> None:
        self._inputs = chat, tool_strict_level
        self._profile: Profile | None = None

    async def __call__(self) -> Profile:
        if self._profile is None:
            self._profile = await asyncio.to_thread(chat_profile, *self._inputs)
        return self._profile


def chat_profile(chat: OpenAIServingChat, tool_strict_level: str | None) -> Profile:
    renderer, templates = chat.online_renderer, chat_templates(chat)
    config = chat.renderer.chat_template_config
    tool_parser = chat.parser_cls and chat.parser_cls.tool_parser_cls
    fields = engine_fields(chat.engine_client)
    fields["defaults"]["max_tokens_limit"] = chat.override_max_tokens
    fields["template"] = {
        "renderer": type(chat.renderer).__name__,
        "sha256": hash_json(templates),
        "reads_clock": renderer.use_harmony or "strftime_now" in str(templates),
        "content_format": config.chat_template_content_format,
        "kwargs": config.default_chat_template_kwargs or {},
        "reasoning_efforts": config.reasoning_effort_map or {},
        "hides_unused_tools": renderer.exclude_tools_when_tool_choice_none,
        "response_role": chat.response_role,
    }
    fields["tools"] = {
        "parser": tool_parser and tool_parser.__name__,
        "auto": chat.enable_auto_tools,
        "strict_level": tool_strict_level,
        "enforces_strict": envs.VLLM_ENFORCE_STRICT_TOOL_CALLING,
    }
    return Profile.of(fields)


def chat_templates(chat: OpenAIServingChat) -> list[str | None]:
    """For a request without tools, and with. None, if the renderer is not Jinja's."""
    if not isinstance(chat.renderer, HfRenderer):
        return []
    tools: tuple[Any, ...] = None, [{}]
    return list(map(chat.renderer.resolve_chat_template, tools))
