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
# Several ways share a call of Philox, as long as its arrays stay in the cache.
_IDS_AT_ONCE = 2**16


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
    # Column after column, as the lists are kept.
    flat, steps = ids.T.ravel(), np.tile(np.arange(len(ids)), ids.shape[1])
    # Ids that have a thread of their own get the same noise on every card.
    shared = {
        stride: noise(seed, steps, flat, least, stride)
        for stride in {stride for _, stride in ways}
    }
    found, count = [], max(_IDS_AT_ONCE // max(ids.size, 1), 1)
    table = np.array(list(ways))
    high = np.flatnonzero(flat >= table[:, 0].min())
    for start in range(0, len(table), count):
        threads, strides = table[start : start + count].T
        own = np.stack([shared[stride] for stride in strides])
        way, index = np.nonzero(flat[high] >= threads[:, None])
        at = high[index]
        own[way, at] = noise(seed, steps[at], flat[at], threads[way], strides[way])
        found += [each.reshape(ids.shape, order="F") for each in own]
    return found


def stride_of(vocab_size: int, threads: int) -> int:
    """How many Philox counters one token uses up."""
    return (vocab_size - 1) // (threads * _WORDS) + 1


def noise(
    seed: int,
    steps: np.ndarray,
    ids: np.ndarray,
    threads: int | np.ndarray,
    stride: int | np.ndarray,
) -> np.ndarray:
    turn, thread = np.divmod(ids, threads)
    call, word = np.divmod(turn, _WORDS)
    words = philox((steps * stride + call, 0, thread, 0), seed)
    chosen = np.take_along_axis(words, word[None], 0)[0]
    uniform = chosen.astype(np.float32) * 2**-32 + 2**-33
    return -np.log((-np.log(uniform)).clip(min=_LEAST_EXPONENTIAL))
