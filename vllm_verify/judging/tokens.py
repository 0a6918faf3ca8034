# SPDX-License-Identifier: Apache-2.0
"""Finds the tokens of a bare answer: in its ids, its logprobs, or else its text."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.layout import Layout, find_spans
from vllm_verify.judging.rebuilt_turn import RebuiltTurn
from vllm_verify.judging.validation import ASK_FOR_TOKENS
from vllm_verify.references import BROKEN, Rendering, Vocabulary
from vllm_verify.result import TokenSource
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.logprobs import LogprobTable, Token
from vllm_verify.wire.message import Message, ToolCall

# The most bytes of a character that the end of an answer can cut off.
_CUT_BYTES = 3
NOT_REBUILT = (
    "The chat template cannot write its tool calls, so their tokens are unknown."
)


class AnswerTokens(NamedTuple):
    tokens: list[int]
    source: TokenSource
    surplus: int | None = 0
    """For text: how many more tokens are billed than it explains, or how many fewer.
    None if nothing is billed."""
    layout: Layout | None = None
    """For text that was rebuilt with its markup."""

    @property
    def has_rebuilt_calls(self) -> bool:
        return self.layout is not None and self.layout.has_calls


async def find_tokens(
    answer: BareAnswer, rendering: Rendering, constraints: Constraints, is_pinned: bool
) -> AnswerTokens:
    # Some engines leave the end token out, and some bill one more.
    billed = (answer.usage.completion_tokens if answer.usage else 0) - (not is_pinned)
    # A gateway drops a stream's empty chunks, and their ids with them.
    is_whole = constraints.include_reasoning and (
        is_pinned or answer.chunk_sizes is None
    )
    needs_ids = rendering.vocabulary is None
    if answer.token_ids and (is_whole or needs_ids or len(answer.token_ids) >= billed):
        return AnswerTokens(answer.token_ids, "token_ids")
    if await _are_its_own(answer, rendering):
        return AnswerTokens(answer.other_ids, "token_ids")
    ids = await _as_ids(answer.logprobs.tokens, rendering.vocabulary)
    if ids and min(ids) >= 0:
        is_whole = is_whole and is_pinned and answer.logprobs.has_ids
        if is_whole or needs_ids or len(ids) >= billed:
            return AnswerTokens(ids, "logprobs")
    if rendering.vocabulary is None:
        detail = "The answer has no token ids, and there is no tokenizer to make them."
        raise CheckFailed(Reason.PARTIAL_EVIDENCE, detail)
    return await _from_text(answer, rendering, rendering.vocabulary, constraints)


async def top_logprobs(
    answer: BareAnswer, found: AnswerTokens, vocabulary: Vocabulary | None
) -> tuple[np.ndarray, np.ndarray]:
    """[n, width] The ids, padded with -1, and their logprobs, padded with NaN."""
    reported, count = answer.logprobs, len(found.tokens)
    if answer.logprobs_by_id and answer.logprobs_by_id.tokens == found.tokens:
        reported = answer.logprobs_by_id
    # One of the two may lack the end token.
    if (
        found.source == "text"
        or not reported.counts
        or abs(len(reported.counts) - count) > 1
    ):
        return np.empty((count, 0), dtype=np.int64), np.empty((count, 0))
    listed = await _as_ids(reported.top_tokens, vocabulary)
    ids, values, _ = LogprobTable.of(
        [*reported.counts, 0], listed, reported.top_logprobs
    )
    if len(reported.counts) != count:  # It may as well have lost one in the middle.
        own = np.array(await _as_ids(reported.tokens, vocabulary))[: count - 1]
        if not np.array_equal(own, found.tokens[: len(own)]):
            ids[:] = -1
    return ids[:count], np.where(ids < 0, np.nan, values)[:count]


async def _are_its_own(answer: BareAnswer, rendering: Rendering) -> bool:
    """Whether `other_ids` are as many as were billed, and spell the message."""
    ids, vocabulary = answer.other_ids, rendering.vocabulary
    if not (ids and vocabulary and answer.usage and max(ids) < rendering.vocab_size):
        return False
    if answer.usage.completion_tokens - len(ids) not in (0, 1):
        return False
    message = _well_formed(answer.message, rendering.echo)
    return bool(find_spans(await vocabulary.decode(ids), message))


async def _as_ids(tokens: list[Token], vocabulary: Vocabulary | None) -> list[int]:
    """-1 for bytes that are no token."""
    if not tokens or isinstance(tokens[0], int):
        return cast(list[int], tokens)
    if vocabulary is None:
        return [-1] * len(tokens)
    return await vocabulary.ids_of(cast(list[bytes], tokens))


async def _from_text(
    answer: BareAnswer,
    rendering: Rendering,
    vocabulary: Vocabulary,
    constraints: Constraints,
) -> AnswerTokens:
    message = _well_formed(answer.message, rendering.echo)
    is_cut = answer.is_cut
    turn = RebuiltTurn(
        message, rendering, vocabulary, is_cut, constraints.earlier_calls
    )
    texts = await turn.spellings()
    if message.tool_calls and not texts:  # What comes before them is still measured.
        message = message._replace(tool_calls=())
        texts = await replace(turn, message=message).spellings()
    billed = answer.usage.completion_tokens if answer.usage else None
    count = None if billed is None else billed - (not is_cut)
    text, tokens = await _spelling_of(
        count, texts or [message.content], vocabulary, rendering.prompt_end
    )
    if not tokens:
        detail = "The answer has no tokens and no text to check."
        if answer.message.tool_calls:
            detail = f"{NOT_REBUILT} {ASK_FOR_TOKENS}"
        raise CheckFailed(Reason.PARTIAL_EVIDENCE, detail)
    layout = await Layout.of(tokens, message, vocabulary) if texts else None
    if billed is None:
        return AnswerTokens(tokens, "text", None, layout)
    unseen = len(text) - len(_body(text)) + _CUT_BYTES * text.endswith(BROKEN)
    if not is_cut:
        stops = () if message.tool_calls else constraints.stop
        unseen += max((len(s.encode(errors="replace")) for s in stops), default=1)
    surplus = billed - len(tokens)
    return AnswerTokens(
        tokens, "text", min(surplus, 0) or max(surplus - unseen, 0), layout
    )


async def _spelling_of(
    count: int | None, texts: list[str], vocabulary: Vocabulary, prompt_end: str
) -> tuple[str, list[int]]:
    """The first that has `count` tokens, or else the very first."""
    tried = []
    for text in texts:
        tokens = await _encoded(_body(text), vocabulary, prompt_end)
        if count in (None, len(tokens)):
            return text, tokens
        tried.append((text, tokens))
    return tried[0]


async def _encoded(text: str, vocabulary: Vocabulary, prompt_end: str) -> list[int]:
    """SentencePiece puts a space before a text, which no model writes after a blank."""
    tokens = await vocabulary.encode(text) if text else []
    if tokens and prompt_end[-1:].isspace() and not text[0].isspace():
        (first,) = await vocabulary.texts(tokens[:1])
        if first.startswith(" "):
            lead = await vocabulary.encode("\n")
            return (await vocabulary.encode(f"\n{text}"))[len(lead) :]
    return tokens


def _body(text: str) -> str:
    """The end of a text is tokenised by what follows it, which was never written."""
    return text.rstrip(BROKEN).rstrip()


def _well_formed(message: Message, echo: str) -> Message:
    """No tokenizer takes a surrogate."""

    def clean(text: str) -> str:
        return text.encode(errors="replace").decode()

    content, reasoning, calls = message
    cleaned = (ToolCall(*map(clean, call)) for call in calls)
    return Message(clean(content.removeprefix(echo)), clean(reasoning), tuple(cleaned))
