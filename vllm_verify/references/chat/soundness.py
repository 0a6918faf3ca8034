# SPDX-License-Identifier: Apache-2.0
"""Finds lists that are not the model's own, and measures the noise in the rest."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vllm_verify.evidence import error_sizes
from vllm_verify.evidence.error_meter import likeliest
from vllm_verify.references.chat import alignment
from vllm_verify.references.chat.greedy_answer import GreedyAnswer
from vllm_verify.references.served.connection import Unusable
from vllm_verify.scores.errors import COMPARED_NATS

COOLER = 0.4
# Halfway, by ratio, between lists that are raw and those that are divided by COOLER.
_MOST_STRETCH = COOLER**-0.5
# No honest server is known to have half as much.
_MOST_NOISE_NATS = 2.0


def check_lists(answers: Sequence[GreedyAnswer]) -> None:
    rows = [r for own in answers for r in zip(own.tokens, own.top_logprobs)]  # noqa: B905
    if any(own.hides_reasoning for own in answers):
        raise Unusable("hides its reasoning, so its answers cannot be followed.")
    gaps = [
        tuple(round(entries[0][1] - value, 3) for _, value in entries[1:])
        for _, entries in rows
    ]
    if 10 * sum(bool(own) and own[0] < COMPARED_NATS for own in gaps) < len(rows):
        raise Unusable(
            "gives one-hot lists: nearly all of them put everything on one token, so "
            "they are not the model's own."
        )
    sizes = [len(own) for own in gaps]
    if 5 * sum(size < max(sizes) for size in sizes) > len(rows):
        raise Unusable("gives processed lists: it has cut the unlikely tokens.")
    if 2 * Counter(gaps).most_common(1)[0][1] > len(rows):
        raise Unusable("gives made-up lists: most of them have the same numbers.")
    if 2 * sum(token in dict(entries) for token, entries in rows) < len(rows):
        raise Unusable("gives made-up lists: most lack the token that it picked.")
    if 2 * sum(len(alignment.own_steps(own)) for own in answers) < len(rows):
        raise Unusable("gives made-up lists: their tokens do not spell its answer.")


def check_raw(greedy: Sequence[GreedyAnswer], cooler: Sequence[GreedyAnswer]) -> None:
    """`cooler` has the same prompts at the temperature COOLER."""
    spreads = np.zeros(2)
    for pair in zip(greedy, cooler, strict=True):
        lists = [own.top_logprobs[0] for own in pair]
        if (width := min(map(len, lists))) > 1:
            spreads += [own[0][1] - own[width - 1][1] for own in lists]
    if spreads.max() >= _MOST_STRETCH * spreads.min():
        raise Unusable(
            "gives processed lists: they change with `temperature`. In vLLM, start it "
            "with `--logprobs-mode raw_logprobs`."
        )


def errors_between(first: GreedyAnswer, second: GreedyAnswer) -> np.ndarray:
    steps = alignment.follow(first, second.reasoning, second.content)
    scores, _ = alignment.choices(first, steps)
    reported = second.tokens, second.top_logprobs
    errors = alignment.errors_of_lists(first, steps, scores, reported)
    return errors[~np.isnan(errors)]


def noise_of(errors: Sequence[np.ndarray]) -> float:
    """From the errors of each pair of answers to one prompt."""
    nats = likeliest(np.sum(list(map(error_sizes.of_reported, errors)), axis=0))
    if nats > _MOST_NOISE_NATS or not any(map(len, errors)):
        raise Unusable("gives made-up lists: asked twice, it gives quite other ones.")
    return round(nats, 3)
