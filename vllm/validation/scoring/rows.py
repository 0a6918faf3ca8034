# SPDX-License-Identifier: Apache-2.0
"""The executor's listings beside the validator's measurements, a row a position."""

from functools import cached_property

import numpy as np

from vllm.v1.sample.deterministic_utils import Contract, DrawRule
from vllm.v1.sample.measurements import Measurements
from vllm.v1.sample.ops.draw_layout import TAIL_ID, UNUSED_ID
from vllm.validation.draws import DROPPED, Draws
from vllm_verify.scores.gaps import Split, Values

_LOW_TEMPERATURE = 0.3


class ComparedPositions:
    """What more than one score needs. A logprob is the validator's unless it is
    `claimed`, and a share is of the tokens that min_p and top_k keep."""

    def __init__(
        self, draws: Draws, own: Measurements, rule: DrawRule, contract: Contract
    ) -> None:
        self.draws, self.own, self.contract = draws, own, contract
        self.greedy = rule.greedy
        self.rule = rule = rule.for_scoring()
        self.temperature = float(rule.temperature)
        self.top_p, self.top_k = float(rule.top_p or 1), rule.top_k or 2**31
        self.index = np.arange(len(draws.tokens))
        self.head = np.ascontiguousarray(own.head)
        self.best = self.head[:, 0]
        self.min_p_edge = self.best + self.temperature * float(
            np.log(float(rule.min_p or 0))
        )

        # [n, width], by the executor's columns.
        self.is_id = draws.ids >= 0
        self.is_tail = draws.ids == TAIL_ID
        self.is_used = draws.ids != UNUSED_ID
        self.is_kept = draws.weights != DROPPED
        self.listed = np.where(self.is_id, own.listed, -np.inf)
        self.entries = np.where(self.is_tail, own.tail[:, None], self.listed)

        is_token = draws.ids == draws.tokens[:, None]
        self.is_listed = is_token.any(1)
        self.tail_column = self.is_tail.argmax(1)
        self.tail_weight = np.where(
            self.is_tail[self.index, self.tail_column],
            draws.weights[self.index, self.tail_column],
            DROPPED,
        )
        # The entry that the executor says it drew: the token's, or else the tail.
        self.column = np.where(self.is_listed, is_token.argmax(1), self.tail_column)
        self.weight = np.where(
            self.is_listed, draws.weights[self.index, self.column], self.tail_weight
        )

    def share(self, logprobs: np.ndarray) -> Values:
        survivors = self.own.survivors
        offsets = logprobs - (survivors[:, None] if logprobs.ndim > 1 else survivors)
        # float32 would round a share to 0 within a few nats of the best token.
        dtype = np.float64 if self.temperature < _LOW_TEMPERATURE else np.float32
        return np.exp(offsets / self.temperature, dtype=dtype)

    @cached_property
    def head_shares(self) -> np.ndarray:
        return self.share(self.head)

    @cached_property
    def kept_ids(self) -> np.ndarray:
        """[n, width] The logprobs of the executor's kept set, without its tail."""
        return np.where(self.is_kept, self.listed, -np.inf)

    @cached_property
    def kept_scaled(self) -> np.ndarray:
        """[n, width] Tempered, and with the tail."""
        return np.where(self.is_kept, self.entries, -np.inf) / self.temperature

    @cached_property
    def split(self) -> Split:
        """The executor's kept set, where honest noise cannot move a filter's edge."""
        return Split.around(self.kept_scaled, self.column)
