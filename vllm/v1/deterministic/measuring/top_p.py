# SPDX-License-Identifier: Apache-2.0
"""top_p's edge on a CPU, which can pick out the few tokens that may lie above it and
sort only those. A GPU would wait to learn how many they are, so it has `FilterEdges`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch


def sorts_candidates(logits: torch.Tensor) -> bool:
    return logits.is_cpu


@np.errstate(all="ignore")
def cut_at_top_p(
    unlisted: torch.Tensor,
    listed: torch.Tensor,
    best: torch.Tensor,
    floor: torch.Tensor,
    survivors: torch.Tensor,
    temperature: float,
    top_ps: Sequence[float],
) -> tuple[torch.Tensor, torch.Tensor]:
    """[n, len(top_ps)] edges, and the logprob of the unlisted set that the first keeps.

    Args:
        unlisted: [n, vocab] Logits, with the listed ones masked.
        listed: [n, width] The listed ones. This and the rest are relative to `best`.
        floor: [n, 1] min_p's edge.
        survivors: [n, 1] The logprob of the set from there up.
    """
    shares = np.array(top_ps)
    # All the tokens that are deeper than this weigh less than any top_p leaves out.
    depth = temperature * math.log((1 - shares[shares < 1].max()) / unlisted.shape[1])
    edges, tails = np.empty((len(best), len(shares)), np.float32), np.empty(best.shape)
    scalars = torch.cat((best, floor, survivors), 1).numpy()
    for row, (offset, least, total) in enumerate(scalars):
        logits = unlisted[row].float().numpy()
        others = logits[np.flatnonzero(logits >= offset + total + depth)] - offset
        ranked = np.sort(np.concatenate((others, listed[row].numpy())))[::-1]
        through = np.exp((ranked - total) / temperature).cumsum(dtype=np.float64)
        # Rounding can carry a search past the last token, and NaN past the end.
        last = through.searchsorted(np.minimum(shares, through[-1]))
        found = ranked.take(last, mode="clip")
        edges[row] = np.where(shares < 1, np.maximum(found, least), least)
        kept = np.exp((others[others >= edges[row, 0]] - total) / temperature)
        tails[row] = total + temperature * np.log(kept.sum())
    return torch.from_numpy(edges), torch.from_numpy(tails).float()
