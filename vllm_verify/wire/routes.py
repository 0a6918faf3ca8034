# SPDX-License-Identifier: Apache-2.0
"""The routes whose answers can be validated."""

import re
from enum import StrEnum
from typing import Any

MAX_CHOICES = 1024
_MESSAGE_TYPES = "message", "message_start"
_MESSAGE_START = re.compile(r'"type"\s*:\s*"message(_start)?"')
_SNIFFED_CHARACTERS = 1024


class Route(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    """Anthropic's."""

    @classmethod
    def of(cls, request: Any, response: Any = None) -> "Route":
        """For a saved request, which does not say where it was sent."""
        if not isinstance(request, dict):
            return cls.CHAT
        if request.get("messages") is None:
            if request.get("input") is not None:
                return cls.RESPONSES
            return cls.CHAT if request.get("prompt") is None else cls.COMPLETIONS
        if request.get("inference_id") is not None:
            return cls.CHAT
        # A plain request would do for both routes, so its answer has to tell.
        is_anthropic = _has_input_schemas(request.get("tools")) or _is_message(response)
        return cls.MESSAGES if is_anthropic else cls.CHAT

    @property
    def limit_fields(self) -> tuple[str, ...]:
        """The first of these that a request sets limits its answer's tokens."""
        return {
            Route.CHAT: ("max_completion_tokens", "max_tokens"),
            Route.COMPLETIONS: ("max_tokens",),
            Route.RESPONSES: ("max_output_tokens",),
            Route.MESSAGES: ("max_tokens",),
        }[self]


def _has_input_schemas(tools: Any) -> bool:
    match tools:
        case [{"input_schema": _} as tool, *_]:
            return "function" not in tool
    return False


def _is_message(response: Any) -> bool:
    """In any stored form."""
    if isinstance(response, dict) and "choices" not in response:
        if "events" not in response:
            return response.get("type") in _MESSAGE_TYPES
        response = response["events"]
    if isinstance(response, list):
        return any(map(_is_message, response[:8]))
    if not isinstance(response, str):
        return False
    is_whole = response.lstrip("\ufeff \t\r\n").startswith("{")
    text = response if is_whole else response[:_SNIFFED_CHARACTERS]
    return '"choices":' not in text and bool(_MESSAGE_START.search(text))
