# SPDX-License-Identifier: Apache-2.0
"""Reduces logits to the logprobs that the sampler would have reported with a token."""

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import as_drawn
from vllm.v1.deterministic.measuring.memory import slabs
from vllm.v1.deterministic.params import LogprobsQuery
from vllm.v1.sample.deterministic_utils import DrawRule


def measure_logprobs(
    logits: torch.Tensor, rule: DrawRule, query: LogprobsQuery, ids: np.ndarray
) -> torch.Tensor:
    """Packed ReportedLogprobs. `logits` are raw or processed, as the query's mode is.
    `ids` is each row's token, and then its listed ids."""
    wanted = async_tensor_h2d(ids.clip(min=0).astype(np.int64), logits.device)
    return torch.cat(
        [_report(logits[s].float(), rule, query, wanted[s]) for s in slabs(logits)]
    )


def _report(
    scores: torch.Tensor, rule: DrawRule, query: LogprobsQuery, wanted: torch.Tensor
) -> torch.Tensor:
    if query.mode.startswith("processed"):
        scores = as_drawn(scores, rule)
    # As upstream's, on the same values, so that ties at -inf give the same ids.
    top_ids = scores.topk(query.num_top).indices
    ranks = (scores >= scores.gather(1, wanted[:, :1])).sum(1, keepdim=True)
    if query.mode.endswith("logprobs"):
        scores = scores.log_softmax(1)
    token, listed = scores.gather(1, wanted).tensor_split([1], 1)
    columns = token, ranks.float(), top_ids.float(), scores.gather(1, top_ids), listed
    return torch.cat(columns, 1)
