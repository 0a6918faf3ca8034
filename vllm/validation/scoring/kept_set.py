# SPDX-License-Identifier: Apache-2.0
"""How far the executor's kept set is from one that the filters could have given."""

from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import LISTED_MASS, MAX_LISTED, WEIGHT_SCALE
from vllm.v1.sample.measurements import EDGE_SLACK_NATS
from vllm.validation.draws import DROPPED
from vllm.validation.scoring.rows import ComparedPositions
from vllm_verify.scores.gaps import Values, capped, log_odds

# The share by which a tail's mass may differ, beyond the 1% a list may leave out.
TAIL_MASS_SLACK = 0.1


class KeptSetError(NamedTuple):
    probability: Values
    """What must move to mend it."""
    nats: Values
    """The error in the logits that would explain it."""

    @classmethod
    def of(cls, probability: Values, nats: Values) -> "KeptSetError":
        nats = np.where(np.isnan(nats), np.inf, nats)
        return cls(capped(probability, nats), np.where(probability > 0, nats, 0))

    def only(self, where: np.ndarray) -> "KeptSetError":
        return KeptSetError(*(np.where(where, values, 0) for values in self))


def kept_set_mismatch(rows: ComparedPositions) -> KeptSetError:
    """The worst of four faults."""
    kept = _KeptSet(rows)
    faults = kept.misordered(), kept.too_few(), *kept.too_many(), kept.wrong_tail()
    probability, nats = np.max(faults, axis=0)
    only_tail = kept.count == 0
    return KeptSetError(
        np.where(only_tail, 1, np.minimum(probability, 1)),
        np.where(only_tail, np.inf, nats),
    )


class _KeptSet:
    def __init__(self, rows: ComparedPositions) -> None:
        self.rows, self.tailed = rows, rows.contract.has_tail
        self.count = np.count_nonzero(rows.is_kept & rows.is_id, axis=1)
        self.kept = -np.sort(-rows.kept_ids, axis=1)
        self.shares = rows.share(self.kept)
        self.mass = self.shares.sum(1)
        self.last = self.kept[rows.index, self.count - 1]
        self.survivors_range = self._survivors_range()

        # Tokens with equal logprobs are alike here, so no ids need to be matched.
        width = min(self.kept.shape[1], MAX_LISTED)
        is_left_out = np.ones(rows.head.shape, dtype=bool)
        is_left_out[:, :width] = rows.head[:, :width] != self.kept[:, :width]
        self.best_left_out = np.where(is_left_out, rows.head, -np.inf).max(1)
        # Kept tokens that tie with the head's last, but are past its end.
        end = rows.head[:, -1:]
        self.past_end = np.maximum(
            np.count_nonzero(self.kept == end, axis=1)
            - np.count_nonzero(rows.head == end, axis=1),
            0,
        )

    def _left_out(self, edge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The count and the share of the head's tokens above `edge` but not kept."""
        rows = self.rows
        above = rows.head > edge[:, None]
        kept = (self.kept > edge[:, None]) & (self.kept >= rows.head[:, -1:])
        count = np.count_nonzero(above, axis=1) - np.count_nonzero(kept, axis=1)
        share = (rows.head_shares * above).sum(1) - (self.shares * kept).sum(1)
        past_end = self.past_end * (rows.head[:, -1] > edge)
        count, share = count + past_end, share + past_end * rows.head_shares[:, -1]
        return count, np.where(count > 0, np.maximum(share, 0), 0)

    def _left_out_above(self, edge: np.ndarray, spare: Values = 0) -> KeptSetError:
        count, share = self._left_out(edge)
        excess = share - count * self.rows.share(edge) - spare
        return KeptSetError.of(excess, self.best_left_out - edge).only(count > 0)

    def _shortfall(self, share: Values, target: Values) -> KeptSetError:
        nats = self.rows.temperature * (log_odds(target) - log_odds(share))
        return KeptSetError.of(target - share, nats)

    def _survivors_range(self) -> tuple[Values, Values]:
        """top_p is a share of the survivors, which honest parties count differently."""
        rows = self.rows
        least = most = np.ones_like(self.mass)
        if rows.rule.min_p:
            others = slice(1, rows.top_k)
            offset = rows.head[:, others] - rows.min_p_edge[:, None]
            near = rows.head_shares[:, others] * (np.abs(offset) < EDGE_SLACK_NATS)
            least = 1 - (near * (offset >= 0)).sum(1)
            most = 1 + (near * (offset < 0)).sum(1)
        if not self.tailed:
            # Other executors may list more than the survivors, or stop at MAX_LISTED.
            listed = rows.share(rows.listed).sum(1)
            is_full = np.count_nonzero(rows.is_id, axis=1) >= MAX_LISTED
            most = np.maximum(most, listed)
            least = np.where(is_full, np.minimum(least, listed), least)
        return least, most

    def misordered(self) -> KeptSetError:
        """A token is left out that is likelier than one that is kept."""
        return self._left_out_above(self.last)

    def too_few(self) -> KeptSetError:
        """No filter ends the list this early. The one that comes nearest counts."""
        rows = self.rows
        has_tail = rows.tail_weight != DROPPED
        spare = has_tail * (1 - LISTED_MASS)
        target = rows.top_p * (1 - spare) * self.survivors_range[0]
        fault = self._shortfall(self.mass, target)
        if rows.rule.min_p:
            by_min_p = self._left_out_above(rows.min_p_edge, spare)
            fault = KeptSetError(*np.minimum(fault, by_min_p))
        is_full = (self.count >= MAX_LISTED) & (has_tail == self.tailed)
        return fault.only((self.count < rows.top_k) & ~is_full)

    def too_many(self) -> tuple[KeptSetError, ...]:
        """Some filter would have dropped the last token."""
        rows = self.rows
        longest = min(rows.top_k, MAX_LISTED) if self.tailed else rows.top_k
        last_share, edge = rows.share(self.last), rows.min_p_edge
        target = min(rows.top_p, LISTED_MASS) if self.tailed else rows.top_p
        before = (self.mass - last_share) / self.survivors_range[1]
        return (
            KeptSetError.of(self.shares[:, longest:].sum(1), np.inf),
            KeptSetError.of(rows.share(edge) - last_share, edge - self.last),
            # By the remainders, since `before` rounds to 1 long before they reach 0.
            self._shortfall(np.maximum(1 - before, last_share), 1 - target),
        )

    def wrong_tail(self) -> KeptSetError:
        rows = self.rows
        if not self.tailed:
            return KeptSetError(*np.zeros((2, len(self.mass))))
        # With no tail, what the head leaves out is counted above.
        left_out = self._left_out(np.full_like(self.mass, -np.inf))[1]
        tail = rows.share(rows.own.tail) - left_out * (rows.tail_weight == DROPPED)
        tail = np.where(tail > 0, tail / (self.mass + tail), 0)
        claimed = np.maximum(rows.tail_weight, 0.5) / WEIGHT_SCALE
        low, high = np.minimum(tail, claimed), np.maximum(tail, claimed)
        return self._shortfall(low * (1 + TAIL_MASS_SLACK) + 1 - LISTED_MASS, high)
