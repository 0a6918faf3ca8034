# SPDX-License-Identifier: Apache-2.0
"""Finds the tokens of a bare answer: in its ids, its logprobs, or else its text."""

from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm_verify.result import TokenSource
from vllm_verify.verdicts import Finding, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.logprobs import Token

_BROKEN = "\ufffd"
# The most bytes of a character that the end of an answer can cut off.
_CUT_BYTES = 3


class Found(NamedTuple):
    tokens: list[int]
    source: TokenSource
    surplus: int | None = 0
    """For text: by how many the billed tokens are more or fewer than it explains.
    None if nothing is billed."""


def find_tokens(answer: BareAnswer, rendered: Rendered, is_pinned: bool) -> Found:
    billed = answer.usage and answer.usage.completion_tokens
    # A gateway drops a stream's empty chunks, and their ids with them.
    is_whole = not rendered.hides_reasoning and (is_pinned or not rendered.is_streamed)
    if answer.token_ids and (is_whole or len(answer.token_ids) >= (billed or 0)):
        return Found(answer.token_ids, "token_ids")
    ids = _as_ids(answer.logprobs.tokens, rendered)
    if ids and min(ids) >= 0:
        is_whole = is_whole and is_pinned and answer.logprobs.has_ids
        if is_whole or len(ids) >= (billed or 0):
            return Found(ids, "logprobs")
    return _from_text(answer, rendered)


def top_logprobs(
    answer: BareAnswer, found: Found, rendered: Rendered
) -> tuple[np.ndarray, np.ndarray]:
    """[n, width] The ids, padded with -1, and their logprobs, padded with NaN."""
    reported, count = answer.logprobs, len(found.tokens)
    if found.source == "text" or len(reported.counts) != count:
        return np.empty((count, 0), dtype=np.int64), np.empty((count, 0))
    counts = np.array(reported.counts)
    is_entry = np.arange(counts.max()) < counts[:, None]
    ids, values = np.full(is_entry.shape, -1), np.full(is_entry.shape, np.nan)
    ids[is_entry] = _as_ids(reported.top_tokens, rendered)
    values[is_entry] = reported.top_logprobs
    return ids, np.where(ids < 0, np.nan, values)


def _as_ids(tokens: list[Token], rendered: Rendered) -> list[int]:
    """-1 for bytes that are no token."""
    if not tokens or isinstance(tokens[0], int):
        return cast(list[int], tokens)
    ids = _ids_by_bytes(rendered.engine.renderer.get_tokenizer())
    return [ids.get(token, -1) for token in tokens]


@lru_cache(maxsize=1)
def _ids_by_bytes(tokenizer: Any) -> dict[Token, int]:
    from xgrammar import TokenizerInfo

    try:
        pieces = TokenizerInfo.from_huggingface(tokenizer).decoded_vocab
    except ValueError:  # Not a tokenizer that it knows. The text will serve.
        return {}
    # vLLM reports a part of a character as nothing, or as a broken one.
    return {
        piece: token
        for token, piece in enumerate(pieces)
        if piece and _BROKEN.encode() not in piece
    }


def _from_text(answer: BareAnswer, rendered: Rendered) -> Found:
    text = _spelled_out(answer, rendered)
    # The end of a text is tokenised by what follows it, which was never written.
    body = text.rstrip(_BROKEN).rstrip()
    tokenizer = rendered.engine.renderer.get_tokenizer()
    tokens = tokenizer.encode(body, add_special_tokens=False)
    if not tokens:
        raise Finding(
            Reason.PARTIAL_EVIDENCE, "The answer has no tokens and no text to check."
        )
    if answer.usage is None:
        return Found(tokens, "text", None)

    unseen = len(text) - len(body) + _CUT_BYTES * text.endswith(_BROKEN)
    if answer.finish_reason != "length":
        stops = (len(stop.encode()) for stop in rendered.params.stop or ())
        unseen += max(stops, default=1)
    surplus = answer.usage.completion_tokens - len(tokens)
    return Found(tokens, "text", max(surplus - unseen, -surplus, 0))


def _spelled_out(answer: BareAnswer, rendered: Rendered) -> str:
    """With the markers that a reasoning parser has taken out."""
    content, reasoning, _ = answer.message
    content = content.removeprefix(rendered.echo)
    markers = rendered.engine.vllm_config.reasoning_config
    if not (reasoning and markers and markers.natural_reasoning_end_token_ids):
        return reasoning + content
    decode = rendered.engine.renderer.get_tokenizer().decode
    opening, closing = (
        decode(ids or [], skip_special_tokens=False)
        for ids in (
            markers.reasoning_start_token_ids,
            markers.natural_reasoning_end_token_ids,
        )
    )
    prompt_end = decode(rendered.prompt_token_ids[-8:], skip_special_tokens=False)
    if prompt_end.rstrip().endswith(opening):
        opening = ""
    return opening + reasoning + (closing + content if content else "")
