# SPDX-License-Identifier: Apache-2.0
"""Puts positions that are already JSON into a body, around pydantic.

The body is written without them, and then cut open at a known key. No one's text can
pass for that key: a quote inside a JSON string is escaped, and no key that a user chose
comes before it.
"""

from typing import Any

import orjson
from fastapi.responses import JSONResponse

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)

_OPENING = '"positions":['
_CHOICE = '"choices":[{'


class ChatResponse(JSONResponse):
    def render(self, content: ChatCompletionResponse) -> bytes:
        lists = []
        for choice in content.choices:
            if choice.artifact is not None:
                lists.append(choice.artifact["positions"])
                choice.artifact["positions"] = []
        body = super().render(content.model_dump())
        head, *tails = body.split(_OPENING.encode(), len(lists))
        # In one join, so that a long answer is copied once.
        parts = [head]
        for positions, tail in zip(lists, tails, strict=True):
            parts[-1] += _OPENING.encode() + positions[0]
            parts += positions[1:]
            parts[-1] += tail
        return b",".join(parts)


class SplicedChunk:
    """As much of a chunk as upstream's writer of events uses."""

    __slots__ = ("choices", "_chunk", "_piece", "_offset")

    def __init__(
        self, chunk: ChatCompletionStreamResponse, piece: dict[str, Any], offset: int
    ) -> None:
        self.choices, self._chunk = chunk.choices, chunk
        self._piece, self._offset = piece, offset

    def model_dump_json(self, **options: Any) -> str:
        positions = b",".join(self._piece.pop("positions")).decode()
        others = orjson.dumps(self._piece).decode()[1:-1] + "," if self._piece else ""
        head, _, tail = self._chunk.model_dump_json(**options).partition(_CHOICE)
        return (
            f'{head}{_CHOICE}"artifact":{{{others}{_OPENING}{positions}]}},'
            f'"artifact_offset":{self._offset},{tail}'
        )
