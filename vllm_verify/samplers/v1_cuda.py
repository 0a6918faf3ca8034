# SPDX-License-Identifier: Apache-2.0
"""The older GPU runner: torch's `exponential_` on CUDA, under the request's generator.

torch starts as many threads as the card can hold, each with a Philox stream of its own.
An id past the last thread takes a later word of an earlier one, and the generator
moves on by as many counters as a thread used. See its DistributionTemplates.h.
"""

from collections.abc import Iterable

import numpy as np

from vllm_verify.samplers.philox import philox

_WORDS = 4
# A model's logits may be padded past its tokenizer's last id.
_PADDING = 4096
_LEAST_EXPONENTIAL = 2**-24


def noises(
    seed: int, ids: np.ndarray, vocab_size: int, cards: Iterable[int]
) -> list[np.ndarray]:
    """For each of `cards`, by its threads, that draws these ids in a way of its own."""
    least = int(ids.max(initial=0)) + 1
    most = max(least, vocab_size + _PADDING)
    ways = dict.fromkeys(
        (min(threads, least), stride)
        for threads in cards
        for stride in range(stride_of(least, threads), stride_of(most, threads) + 1)
    )
    steps = np.broadcast_to(np.arange(len(ids))[:, None], ids.shape)
    # Ids that have a thread of their own get the same noise on every card.
    shared = {
        stride: noise(seed, steps, ids, least, stride)
        for stride in {stride for _, stride in ways}
    }
    found = []
    for threads, stride in ways:
        found.append(own := shared[stride].copy())
        if threads < least:
            late = ids >= threads
            own[late] = noise(seed, steps[late], ids[late], threads, stride)
    return found


def stride_of(vocab_size: int, threads: int) -> int:
    """How many Philox counters one token uses up."""
    return (vocab_size - 1) // (threads * _WORDS) + 1


def noise(
    seed: int, steps: np.ndarray, ids: np.ndarray, threads: int, stride: int
) -> np.ndarray:
    turn, thread = np.divmod(ids, threads)
    call, word = np.divmod(turn, _WORDS)
    words = philox((steps * stride + call, 0, thread, 0), seed)
    chosen = np.take_along_axis(words, word[None], 0)[0]
    uniform = chosen.astype(np.float32) * 2**-32 + 2**-33
    return -np.log((-np.log(uniform)).clip(min=_LEAST_EXPONENTIAL))
