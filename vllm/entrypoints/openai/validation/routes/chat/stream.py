# SPDX-License-Identifier: Apache-2.0
"""Puts the pieces of an artifact into chat chunks."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponseStreamChoice,
)
from vllm.entrypoints.openai.validation.routes.chat.splicing import SplicedChunk
from vllm.entrypoints.openai.validation.routes.stream import ArtifactStream
from vllm.entrypoints.serve.engine.protocol import UsageInfo


async def attach_pieces(
    stream: ArtifactStream, chunks: AsyncIterator[Any], as_json: bool
) -> AsyncGenerator[Any, None]:
    async for chunk in chunks:
        # An error has no choices, and a chunk of usage an empty list.
        choices = getattr(chunk, "choices", None)
        if choices and _carries_something(choice := choices[0]):
            is_last = choice.finish_reason is not None
            piece, offset, usage = stream.take(choice.index, is_last)
            if usage is not None:
                chunk.usage = UsageInfo.model_validate(usage)
            if piece is not None and as_json:
                chunk = SplicedChunk(chunk, piece, offset)
            elif piece is not None:
                choice.artifact, choice.artifact_offset = piece, offset
        yield chunk


def _carries_something(choice: ChatCompletionResponseStreamChoice) -> bool:
    delta = choice.delta
    return bool(
        delta.content or delta.reasoning or delta.tool_calls or choice.finish_reason
    )
