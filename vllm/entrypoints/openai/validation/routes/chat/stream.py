# SPDX-License-Identifier: Apache-2.0
"""Shares an artifact out among a stream's chunks."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, cast

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponseStreamChoice,
)
from vllm.entrypoints.openai.validation.routes.chat.splicing import SplicedChunk
from vllm.entrypoints.serve.engine.protocol import UsageInfo
from vllm.outputs import RequestOutput

Header = dict[str, Any]


class ArtifactStream:
    """Stands on both sides of upstream's generator of chunks. Positions wait here for
    a chunk that carries something, because gateways drop the others."""

    def __init__(
        self, label: Callable[[Header], Header], as_json: bool, has_usage: bool
    ) -> None:
        self._label, self._as_json, self._has_usage = label, as_json, has_usage
        self._held: list[dict[str, Any]] = []
        """A piece for each step. The stream's first has the header."""
        self._num_prompt_tokens = 0

    async def collect(
        self, results: AsyncIterator[RequestOutput]
    ) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(cast(AsyncGenerator, results)):
            async for result in results:
                self._num_prompt_tokens = len(result.prompt_token_ids or ())
                for output in result.outputs:
                    if output.artifact is not None:
                        self._held.append(output.artifact)
                yield result

    async def attach(self, chunks: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        offset = 0
        async for chunk in chunks:
            # An error has no choices, and a chunk of usage an empty list.
            choices = getattr(chunk, "choices", None)
            if not choices or not _carries_something(choice := choices[0]):
                yield chunk
                continue
            piece, start = None, offset
            if self._held:
                piece = self._join_held() if offset else self._label(self._join_held())
                offset += len(piece["positions"])
            if choice.finish_reason is not None:
                self._add_usage(chunk, piece, offset)
            if piece is not None and self._as_json:
                chunk = SplicedChunk(chunk, piece, start)
            elif piece is not None:
                choice.artifact, choice.artifact_offset = piece, start
            yield chunk

    def _add_usage(self, chunk: Any, piece: dict[str, Any] | None, count: int) -> None:
        """The digest covers `usage`, so a stream cannot go without it."""
        prompt = self._num_prompt_tokens
        if not self._has_usage:
            chunk.usage = UsageInfo(
                prompt_tokens=prompt,
                completion_tokens=count,
                total_tokens=prompt + count,
            )
        if piece is not None:
            # LiteLLM drops a `usage` that its client did not ask for.
            piece["prompt_tokens"] = prompt

    def _join_held(self) -> dict[str, Any]:
        held, self._held = self._held, []
        if len(held) == 1:
            return held[0]
        return {
            **held[0],
            "positions": [
                position for piece in held for position in piece["positions"]
            ],
            # A validator runs the stream's parsers again, in these same steps.
            "steps": [len(piece["positions"]) for piece in held],
        }


def _carries_something(choice: ChatCompletionResponseStreamChoice) -> bool:
    delta = choice.delta
    return bool(
        delta.content or delta.reasoning or delta.tool_calls or choice.finish_reason
    )
