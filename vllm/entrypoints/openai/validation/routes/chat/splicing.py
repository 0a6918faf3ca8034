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
        artifact = content.choices[0].artifact if content.choices else None
        if artifact is None:
            return super().render(content.model_dump())
        positions, artifact["positions"] = artifact["positions"], []
        body = super().render(content.model_dump())
        head, opening, tail = body.partition(_OPENING.encode())
        # In one join, so that a long answer is copied once.
        positions[0] = head + opening + positions[0]
        positions[-1] += tail
        return b",".join(positions)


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
