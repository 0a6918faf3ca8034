# SPDX-License-Identifier: Apache-2.0
"""Puts positions that are already JSON into a body, around pydantic.

The body is written with an empty list of positions, which is then filled. No one's
text can pass for that list: a quote inside a JSON string is escaped, and no key that a
user chose comes before the artifact.
"""

from typing import Any

from fastapi.responses import JSONResponse

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)

_OPENING = '"positions":['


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

    __slots__ = ("choices", "_chunk", "_positions")

    def __init__(
        self, chunk: ChatCompletionStreamResponse, positions: list[bytes]
    ) -> None:
        self.choices, self._chunk, self._positions = chunk.choices, chunk, positions

    def model_dump_json(self, **options: Any) -> str:
        head, _, tail = self._chunk.model_dump_json(**options).partition(_OPENING)
        return f"{head}{_OPENING}{b','.join(self._positions).decode()}{tail}"
