# SPDX-License-Identifier: Apache-2.0
"""The Gumbel noise of stock vLLM's seeded draw, for every token of a row.

Upstream's kernels return only the winner, and a validator needs the margins. The noise
is MurmurHash3 of four words: the seed's two, a position, and a token id. A test holds
it equal to both of upstream's kernels.
"""

import numpy as np
import torch

_BELOW_ONE = 1 - 2**-24


def noise_keys(seed: int, prompt_len: int, count: int) -> np.ndarray:
    """int32 [count] The hash of each position of an answer, before the token's id."""
    state = torch.zeros(1, dtype=torch.int32)
    for word in torch.tensor([seed]).view(torch.int32):
        state = _absorb(state, word)
    # A draw goes by the absolute position of the token before it.
    positions = torch.arange(count, dtype=torch.int32) + (prompt_len - 1)
    return _absorb(state, positions).numpy()


def stock_noise(keys: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """float32 [len(keys), vocab_size]"""
    ids = torch.arange(vocab_size, dtype=torch.int32, device=keys.device)
    state = _absorb(keys[:, None], ids).bitwise_xor_(16)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        state.bitwise_xor_(_shifted(state, shift)).mul_(_signed(factor))
    state.bitwise_xor_(_shifted(state, 16))

    # In halves, which float32 holds exactly. A hash of 0 gives 22.9, not infinity.
    uniform = (state & 0xFFFF).float().add_(0.5).mul_(2**-32)
    uniform.add_(_shifted(state, 16), alpha=2**-16).clamp_(max=_BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _absorb(state: torch.Tensor, word: torch.Tensor) -> torch.Tensor:
    word = _rotated(word * _signed(0xCC9E2D51), 15) * 0x1B873593
    return _rotated(state ^ word, 13).mul_(5).add_(_signed(0xE6546B64))


def _rotated(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values << bits).bitwise_or_(_shifted(values, 32 - bits))


def _shifted(values: torch.Tensor, bits: int) -> torch.Tensor:
    """To the right, as if unsigned. torch has no arithmetic on uint32."""
    return (values >> bits).bitwise_and_(2 ** (32 - bits) - 1)


def _signed(word: int) -> int:
    return word - 2**32
