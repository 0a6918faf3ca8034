# SPDX-License-Identifier: Apache-2.0
"""Stock vLLM's seeded draws, recomputed on the host for a few ids a position."""

import numpy as np

from vllm_verify.samplers import cards, v1_cuda, v2, v2_philox

V2, V1_CUDA, V2_PHILOX = "v2", "v1-cuda", "v2-philox"
SAMPLERS: tuple[str, ...] = (V2, V1_CUDA, V2_PHILOX)

_BY_ABSOLUTE_POSITION = {V2: v2.noise, V2_PHILOX: v2_philox.noise}


def noises(
    sampler: str,
    seed: int,
    prompt_length: int | None,
    ids: np.ndarray,
    vocab_size: int,
    every_card: bool = False,
) -> list[np.ndarray]:
    """float32 [n, k] Gumbel noise for each distinct way in which `sampler` could have
    drawn. The token is the one with the largest `logprob / temperature + noise`.

    Row i of `ids` is for the answer's token number i. Padding, -1, gets finite noise.
    `vocab_size` may be an upper bound. The list is empty if the sampler needs a prompt
    length that is not known. `every_card` adds hundreds of ways, for rare cards.
    """
    seed %= 2**64
    words = ids.clip(min=0).astype(np.uint32)
    if sampler == V1_CUDA:
        return v1_cuda.noises(
            seed, words, vocab_size, cards.ALL if every_card else cards.COMMON
        )
    noise = _BY_ABSOLUTE_POSITION[sampler]
    if prompt_length is None:
        return []
    # A draw goes by the position of the token before it.
    positions = np.arange(len(ids)) + (prompt_length - 1) % 2**32
    return [noise(seed, positions.astype(np.uint32)[:, None], words)]
