# SPDX-License-Identifier: Apache-2.0
"""The routes whose answers can be validated."""

from enum import StrEnum
from typing import Any

MAX_CHOICES = 1024


class Route(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"

    @classmethod
    def of(cls, request: Any) -> "Route":
        """For a saved request, which does not say where it was sent."""
        if isinstance(request, dict) and request.get("messages") is None:
            if request.get("input") is not None:
                return cls.RESPONSES
            if request.get("prompt") is not None:
                return cls.COMPLETIONS
        return cls.CHAT

    @property
    def limit_fields(self) -> tuple[str, ...]:
        """The first of these that a request sets limits its answer's tokens."""
        return {
            Route.CHAT: ("max_completion_tokens", "max_tokens"),
            Route.COMPLETIONS: ("max_tokens",),
            Route.RESPONSES: ("max_output_tokens",),
        }[self]
