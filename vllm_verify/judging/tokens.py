# SPDX-License-Identifier: Apache-2.0
"""Finds the tokens of a bare answer: in its ids, its logprobs, or else its text."""

from typing import NamedTuple, cast

import numpy as np

from vllm_verify.judging.asks import Asks
from vllm_verify.references import Rendering, Vocabulary
from vllm_verify.result import TokenSource
from vllm_verify.verdicts import Finding, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.logprobs import Token

BROKEN = "\ufffd"
# The most bytes of a character that the end of an answer can cut off.
_CUT_BYTES = 3
_THINKING = "<think>", "</think>"
CUT_SHORT = "length", "max_tokens", "model_length"


class Found(NamedTuple):
    tokens: list[int]
    source: TokenSource
    surplus: int | None = 0
    """For text: how many more tokens are billed than it explains, or how many fewer.
    None if nothing is billed."""


async def find_tokens(
    answer: BareAnswer, rendering: Rendering, asks: Asks, is_pinned: bool
) -> Found:
    # Some engines leave the end token out, and some bill one more.
    billed = (answer.usage.completion_tokens if answer.usage else 0) - (not is_pinned)
    # A gateway drops a stream's empty chunks, and their ids with them.
    is_whole = asks.include_reasoning and (is_pinned or answer.chunk_sizes is None)
    needs_ids = rendering.vocabulary is None
    if answer.token_ids and (is_whole or needs_ids or len(answer.token_ids) >= billed):
        return Found(answer.token_ids, "token_ids")
    ids = await _as_ids(answer.logprobs.tokens, rendering.vocabulary)
    if ids and min(ids) >= 0:
        is_whole = is_whole and is_pinned and answer.logprobs.has_ids
        if is_whole or needs_ids or len(ids) >= billed:
            return Found(ids, "logprobs")
    if rendering.vocabulary is None:
        detail = "The answer has no token ids, and there is no tokenizer to make them."
        raise Finding(Reason.PARTIAL_EVIDENCE, detail)
    return await _from_text(answer, rendering, rendering.vocabulary, asks)


async def top_logprobs(
    answer: BareAnswer, found: Found, vocabulary: Vocabulary | None
) -> tuple[np.ndarray, np.ndarray]:
    """[n, width] The ids, padded with -1, and their logprobs, padded with NaN."""
    reported, count = answer.logprobs, len(found.tokens)
    # One of the two may lack the end token.
    if (
        found.source == "text"
        or not reported.counts
        or abs(len(reported.counts) - count) > 1
    ):
        return np.empty((count, 0), dtype=np.int64), np.empty((count, 0))
    counts = np.array([*reported.counts, 0])
    is_entry = np.arange(counts.max()) < counts[:, None]
    ids, values = np.full(is_entry.shape, -1), np.full(is_entry.shape, np.nan)
    ids[is_entry] = await _as_ids(reported.top_tokens, vocabulary)
    values[is_entry] = reported.top_logprobs
    if len(reported.counts) != count:  # It may as well have lost one in the middle.
        own = np.array(await _as_ids(reported.tokens, vocabulary))[: count - 1]
        if not np.array_equal(own, found.tokens[: len(own)]):
            ids[:] = -1
    return ids[:count], np.where(ids < 0, np.nan, values)[:count]


async def _as_ids(tokens: list[Token], vocabulary: Vocabulary | None) -> list[int]:
    """-1 for bytes that are no token."""
    if not tokens or isinstance(tokens[0], int):
        return cast(list[int], tokens)
    if vocabulary is None:
        return [-1] * len(tokens)
    return await vocabulary.ids_of(cast(list[bytes], tokens))


async def _from_text(
    answer: BareAnswer, rendering: Rendering, vocabulary: Vocabulary, asks: Asks
) -> Found:
    text = await _spelled_out(answer, rendering, vocabulary)
    text = text.encode(errors="replace").decode()  # No tokenizer takes a surrogate.
    # The end of a text is tokenised by what follows it, which was never written.
    body = text.rstrip(BROKEN).rstrip()
    if not (tokens := await vocabulary.encode(body) if body else []):
        detail = "The answer has no tokens and no text to check."
        raise Finding(Reason.PARTIAL_EVIDENCE, detail)
    if answer.usage is None:
        return Found(tokens, "text", None)
    unseen = len(text) - len(body) + _CUT_BYTES * text.endswith(BROKEN)
    if answer.finish_reason not in CUT_SHORT:
        unseen += max(
            (len(stop.encode(errors="replace")) for stop in asks.stop), default=1
        )
    surplus = answer.usage.completion_tokens - len(tokens)
    return Found(tokens, "text", min(surplus, 0) or max(surplus - unseen, 0))


async def _spelled_out(
    answer: BareAnswer, rendering: Rendering, vocabulary: Vocabulary
) -> str:
    """With the markers that a reasoning parser has taken out."""
    content, reasoning, _ = answer.message
    content, markers = content.removeprefix(rendering.echo), rendering.reasoning_markers
    if (
        reasoning
        and markers is None
        and len(await vocabulary.encode(_THINKING[1])) == 1
    ):
        markers = _THINKING
    if not (reasoning and markers):
        return reasoning + content
    opening, closing = markers
    if (
        (await vocabulary.decode((rendering.prompt or [])[-8:]))
        .rstrip()
        .endswith(opening)
    ):
        opening = ""
    return opening + reasoning + (closing + content if content else "")
