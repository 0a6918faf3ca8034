# SPDX-License-Identifier: Apache-2.0
"""The texts that a result has for people: of each token, and of the model's picks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, pairwise

import numpy as np

from vllm_verify.judging.trial import Trial
from vllm_verify.references import BROKEN, is_whole
from vllm_verify.references.call_log import NotInCallLog
from vllm_verify.result import PositionScores
from vllm_verify.scores.margins import Margins

# With no seed, only a token this rare is set beside the likeliest.
_RARE = 0.01


async def spell_out(scores: PositionScores, trial: Trial) -> None:
    if (vocabulary := trial.hypotheses.rendering.vocabulary) is None:
        return
    picks = _other_picks(scores, trial)
    with suppress(NotInCallLog):  # An older recording has no such calls.
        if not all(map(is_whole, scores.text)):
            whole = await vocabulary.decode(trial.hypotheses.tokens.tolist())
            scores.text = in_whole_characters(scores.text, whole)
        if picks:
            texts = await vocabulary.texts(list(picks.values()))
            scores.expected = [None] * len(scores.text)
            for index, text in zip(picks, texts, strict=True):
                scores.expected[index] = text if is_whole(text) else BROKEN


@np.errstate(all="ignore")
def _other_picks(scores: PositionScores, trial: Trial) -> dict[int, int]:
    """By position."""
    is_other = np.array(scores.least_error, float) > 0
    if scores.rarity:
        is_other = np.array(scores.rarity, float) < _RARE
    fit = trial.fit
    # A pick by a seed that the executor does not follow would say nothing.
    is_followed = all(each.is_followed for each in fit.errors.values()) if fit else True
    if not is_other.any() or (trial.seeded and not is_followed):
        return {}
    hypotheses, seeded = trial.hypotheses, trial.seeded
    lists, _, filters = hypotheses.asked
    noise = hypotheses.temperature * seeded.noise if seeded else None
    picks = Margins(lists, hypotheses.tokens, filters).winners(noise)
    is_other &= (picks != hypotheses.tokens) & (picks >= 0)
    return {int(index): int(picks[index]) for index in np.flatnonzero(is_other)}


def in_whole_characters(pieces: Sequence[str], whole: str) -> list[str]:
    """A run of tokens that are parts of characters shares the text that it spells. A
    character goes to about the last of its tokens, and the others get nothing."""
    runs = [list(run) for _, run in groupby(pieces, is_whole)]
    texts, done = list[str](), 0
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        if is_whole(run[0]):
            own = "".join(run)
            texts += run
            # A tokenizer may drop the space at the start of a text.
            done += len(own if whole.startswith(own, done) else own.lstrip())
            continue
        end = whole.find("".join(following), done + 1) if following else len(whole)
        characters = re.findall(r"\s*\S|\s+", whole[done : max(end, done)])
        cuts = (len(characters) * count // len(run) for count in range(len(run) + 1))
        texts += ("".join(characters[start:stop]) for start, stop in pairwise(cuts))
        done = max(end, done)
    return texts
