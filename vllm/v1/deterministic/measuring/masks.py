# SPDX-License-Identifier: Apache-2.0
"""A grammar's masks for one step of a prefill, from the scheduler to the sampler."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput


class AnswerMasks(NamedTuple):
    """A mask is 19 KB at a vocabulary of 152k, and most repeat, so each goes once."""

    distinct: np.ndarray
    """uint8 [num_distinct, ceil(vocab / 32) * 4] One bit a token, set if allowed."""
    indices: np.ndarray
    """[num_positions] Each position's row of `distinct`."""
    start: int
    """The answer's position that `indices` begins at."""
    length: int
    """The answer's length, cut after a token that the grammar has rejected."""

    @property
    def end(self) -> int:
        return self.start + len(self.indices)

    def apply(self, logits: torch.Tensor, start: int) -> None:
        """Mask, in place, the logits of answer positions from `start` on."""
        device = logits.device
        indices = self.indices[start - self.start :][: len(logits)]
        used, rows = np.unique(indices, return_inverse=True)
        packed = async_tensor_h2d(self.distinct[used], device)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
        banned = ((packed[:, :, None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
        if len(used) > 1:
            banned = banned[async_tensor_h2d(rows, device)]
        logits.masked_fill_(banned, -math.inf)


@dataclass(slots=True)
class GrammarOutputWithAnswers(GrammarOutput):
    answer_masks: dict[str, AnswerMasks]
