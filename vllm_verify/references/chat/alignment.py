# SPDX-License-Identifier: Apache-2.0
"""Follows a text along a reference's greedy answer, up to its first other token.

It needs no tokenizer: the reference's lists spell the tokens that could come next.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from vllm_verify.references import BROKEN, is_whole
from vllm_verify.references.chat.greedy_answer import GreedyAnswer, Listing
from vllm_verify.scores.errors import logprob_errors
from vllm_verify.wire.logprobs import MAX_TOP_LOGPROBS

_PIECE = re.compile(r" ?\w+| ?[^\w\s]+|\s+")


class Step(NamedTuple):
    position: int
    """In the reference's answer."""
    token: str
    """The executor's. If the list does not have it, its text up to the next space."""


class Span(NamedTuple):
    position: int
    start: int
    end: int
    """In the text that the token is a part of."""


def follow(own: GreedyAnswer, reasoning: str, content: str) -> list[Step]:
    """Only the last step can be another token than the reference's."""
    steps: list[Step] = []
    for ours, theirs in (own.reasoning, reasoning), (own.content, content):
        first = steps[-1].position + 1 if steps else 0
        steps += _steps(own, _spans(own.tokens, first, ours), ours, theirs)
        if ours.strip() != theirs.strip():
            break
    return steps


def own_steps(own: GreedyAnswer) -> list[Step]:
    return follow(own, own.reasoning, own.content)


def to_its_end(own: GreedyAnswer, steps: list[Step], limit: float) -> list[Step]:
    """With a step to no listed token, if the text ends or strays where it need not."""
    has_parted = steps and steps[-1].token != own.tokens[steps[-1].position]
    left = [step for step in own_steps(own)[len(steps) :] if step.position < limit]
    if has_parted or not any(step.token.strip() for step in left):
        return steps
    return [*steps, Step(left[0].position, "")]


def choices(own: GreedyAnswer, steps: Sequence[Step]) -> tuple[np.ndarray, np.ndarray]:
    """[step, width] The logprobs of the tokens that competed, and which was picked."""
    scores = np.full((len(steps), MAX_TOP_LOGPROBS), -np.inf)
    is_token = np.zeros(scores.shape, dtype=bool)
    for row, (position, token) in enumerate(steps):
        texts = [text for text, _ in own.top_logprobs[position]]
        scores[row, : len(texts)] = [value for _, value in own.top_logprobs[position]]
        if token in texts:
            is_token[row, texts.index(token)] = True
        elif token != own.tokens[position] and texts and BROKEN not in "".join(texts):
            is_token[row, len(texts) - 1] = True  # It is at least that far behind.
        if (picked := own.tokens[position]) in texts:
            # A setting that the lists do not show has ruled out those above its pick.
            scores[row, : texts.index(picked)] = -np.inf
    return scores, is_token


def have_come_before(
    own: GreedyAnswer, steps: Sequence[Step], prompt: str
) -> np.ndarray:
    """[step, width] Of each entry, as far as the prompt's words show its tokens."""
    is_seen = np.zeros((len(steps), MAX_TOP_LOGPROBS), dtype=bool)
    seen = set(_PIECE.findall(prompt))
    for row, (position, token) in enumerate(steps):
        entries = own.top_logprobs[position]
        is_seen[row, : len(entries)] = [text in seen for text, _ in entries]
        seen.add(token)
    return is_seen


def among_their_kind(
    scores: np.ndarray, is_token: np.ndarray, is_seen: np.ndarray
) -> np.ndarray:
    """A server may have a penalty of its own for tokens that have come before. That
    lowers all of those alike, so a token is held only against those of its kind."""
    is_alike = is_seen == (is_seen & is_token).any(1, keepdims=True)
    return np.where(is_alike, scores, -np.inf)


def errors_of_lists(
    own: GreedyAnswer,
    steps: Sequence[Step],
    scores: np.ndarray,
    reported: tuple[list[str], list[Listing]],
) -> np.ndarray:
    """[step] The error in the gaps of another server's lists, or NaN."""
    tokens, lists = reported
    claimed = np.full(scores.shape, -np.inf)
    shared = len(commonprefix([own.tokens, tokens]))
    for row, (position, _) in enumerate(steps):
        if position <= shared and position < len(lists):
            theirs = dict(reversed(lists[position]))
            for column, (text, _) in enumerate(own.top_logprobs[position]):
                claimed[row, column] = theirs.get(text, -np.inf)
    with np.errstate(invalid="ignore"):
        return logprob_errors(np.where(claimed > -np.inf, scores, -np.inf), claimed)


def _spans(tokens: list[str], first: int, text: str) -> list[Span]:
    """The run of tokens that spells the most of the text. Markup may come before it."""
    runs = (_run(tokens, start, text) for start in range(first, len(tokens)))
    return max(runs, key=len, default=[])


def _run(tokens: list[str], first: int, text: str) -> list[Span]:
    spans, start = [], 0
    for position in range(first, len(tokens)):
        if not (length := _spelt(tokens[position], text[start:])):
            break
        spans.append(Span(position, start, start := start + length))
    return spans


def _spelt(token: str, text: str) -> int:
    """How much of the text's start the token spells. Servers drop the space before a
    text, and some drop that before each token in their lists."""
    if not is_whole(token):
        return 0
    if text.startswith(token):
        return len(token)
    word, rest = token.lstrip(), text.lstrip()
    return len(text) - len(rest) + len(word) if word and rest.startswith(word) else 0


def _steps(own: GreedyAnswer, spans: list[Span], ours: str, theirs: str) -> list[Step]:
    common = len(commonprefix([ours, theirs]))
    shared = [span for span in spans if span.end <= common]
    steps = [Step(span.position, own.tokens[span.position]) for span in shared]
    end = shared[-1].end if shared else 0
    if theirs[end:].strip() == "" or ours == theirs:
        return steps
    # Its token may also be a longer one in place of the last that seems to be shared.
    options = [
        (theirs.startswith(text, start), start + length, -position, text)
        for position, start, _ in spans[max(len(shared) - 1, 0) : len(shared) + 1]
        for text, _ in own.top_logprobs[position]
        if (length := _spelt(text, theirs[start:])) > end - start
    ]
    if options:
        *_, rank, token = max(options)
        if token == own.tokens[-rank]:  # Only a space differs, and no list shows how.
            return steps
        return [*(step for step in steps if step.position < -rank), Step(-rank, token)]
    # A text that ends inside the reference's token may only have been cut.
    if len(shared) < len(spans) and is_whole(theirs[common : common + 1]):
        piece = _PIECE.match(theirs, end)
        steps.append(Step(spans[len(shared)].position, piece[0] if piece else ""))
    return steps
