# SPDX-License-Identifier: Apache-2.0
"""Shares each choice's artifact out among a stream's chunks."""

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, cast

Header = dict[str, Any]


class Share(NamedTuple):
    """What one chunk carries."""

    piece: dict[str, Any] | None
    offset: int
    usage: dict[str, int] | None


class ArtifactStream:
    """Stands on both sides of upstream's generator of chunks. Positions wait here for
    a chunk that carries something, because gateways drop the others."""

    def __init__(
        self, request: Any, label: Callable[[Header], Header], forces_usage: bool
    ) -> None:
        options = request.stream_options
        self._has_usage = forces_usage or bool(options and options.include_usage)
        self._label, self._num_unfinished = label, request.n or 1
        self._held: dict[int, list[dict[str, Any]]] = defaultdict(list)
        """For each choice, a piece for each step. Its first has the header."""
        self._offsets: Counter[int] = Counter()
        self._num_prompt_tokens = 0

    async def collect(self, results: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        """A result may come in a pair, after its prompt's index."""
        async with aclosing(cast(AsyncGenerator, results)):
            async for item in results:
                result = item[1] if type(item) is tuple else item
                self._num_prompt_tokens = len(result.prompt_token_ids or ())
                for output in result.outputs:
                    if output.artifact is not None:
                        self._held[output.index].append(output.artifact)
                yield item

    def take(self, index: int, is_last: bool) -> Share:
        piece, start, usage = None, self._offsets[index], None
        if held := self._held.pop(index, None):
            piece = join_pieces(held) if start else self._label(join_pieces(held))
            self._offsets[index] += len(piece["positions"])
        if not is_last:
            return Share(piece, start, None)
        prompt, count = self._num_prompt_tokens, self._offsets.total()
        self._num_unfinished -= 1
        # The digest covers `usage`, so a stream cannot go without it.
        if not (self._has_usage or self._num_unfinished):
            usage = {
                "prompt_tokens": prompt,
                "completion_tokens": count,
                "total_tokens": prompt + count,
            }
        if piece is not None:
            # LiteLLM drops a `usage` that its client did not ask for.
            piece["prompt_tokens"] = prompt
        return Share(piece, start, usage)


def join_pieces(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    if len(pieces) == 1:
        return pieces[0]
    return {
        **pieces[0],
        "positions": [position for piece in pieces for position in piece["positions"]],
        # A validator runs the stream's parsers again, in these same steps.
        "steps": [len(piece["positions"]) for piece in pieces],
    }
