# SPDX-License-Identifier: Apache-2.0
"""The list that the validator would have drawn from, and what moves its edges."""

import numpy as np

from vllm.v1.sample.deterministic_utils import LISTED_MASS, MAX_LISTED
from vllm.validation.draws import DROPPED
from vllm.validation.scoring.rows import ComparedPositions
from vllm_verify.scores.gaps import Group, Values, log_odds

_POWERS_OF_TEN = 10 ** np.arange(8, dtype=np.int32)
# Below this share, float32 cannot tell two lists apart.
_LEAST_SHARE = 1e-4


class ValidatorListing:
    """A prefix of the validator's head, and under some contracts a tail."""

    def __init__(self, rows: ComparedPositions) -> None:
        self.rows = rows
        self.edge = rows.best if rows.greedy else rows.own.edge
        self.is_listed = (rows.head >= self.edge[:, None]) & (rows.head > -np.inf)
        self.is_listed[:, 1 if rows.greedy else rows.top_k :] = False
        count = np.count_nonzero(self.is_listed, axis=1)
        self.listed_share: Values = rows.top_p
        self.tail_share = np.zeros_like(rows.best)
        if rows.contract.has_tail and not rows.greedy:
            through = rows.head_shares.cumsum(1)
            kept = through[rows.index, count - 1]
            kept = np.where(count < MAX_LISTED, kept, np.maximum(kept, rows.top_p))
            self.listed_share = LISTED_MASS * kept
            self.is_listed[:, 1:] &= through[:, :-1] < self.listed_share[:, None]
            count = np.count_nonzero(self.is_listed, axis=1)
            self.tail_share = kept - through[rows.index, count - 1]
        self.last = rows.head[rows.index, count - 1]
        # Past the head, the next token is taken to be as likely as its last.
        self.best_cut = rows.head[rows.index, np.minimum(count, MAX_LISTED - 1)]

    def groups(self) -> tuple[Group, Group, Group]:
        """What the draw has before, at and after the reported entry. The token is
        listed, or in the tail, as the executor says: see `admission`."""
        rows, tokens = self.rows, self.rows.draws.tokens.astype(np.int32)
        ids = rows.own.head_ids.astype(np.int32)
        is_other = self.is_listed & (ids != tokens[:, None])
        is_before = _draw_order(ids) < _draw_order(tokens)[:, None]
        is_before |= ~rows.is_listed[:, None]
        scaled = (rows.head - rows.own.survivors[:, None]) / rows.temperature
        before = Group.of(np.where(is_other & is_before, scaled, -np.inf))
        after = Group.of(np.where(is_other & ~is_before, scaled, -np.inf))

        token = (rows.own.token - rows.own.survivors) / rows.temperature
        in_own_tail = (is_other == self.is_listed).all(1)
        rest = np.log(np.maximum(self.tail_share - in_own_tail * np.exp(token), 0))
        # A tail's tokens are at most as likely as the first that is not listed.
        tail = Group(rest, rest + np.minimum(rest, np.log(rows.share(self.best_cut))))
        at = Group(token, 2 * token).joined(tail.only(~rows.is_listed))
        return before, at, after.joined(tail.only(rows.is_listed))

    def winners(self) -> np.ndarray:
        """The id that the draw gives on this list, or -1 for its tail."""
        rows, ids = self.rows, self.rows.own.head_ids.astype(np.int32)
        if rows.greedy:
            return ids[:, 0]
        order = np.argsort(_draw_order(ids), axis=1)
        ends = np.take_along_axis(rows.head_shares * self.is_listed, order, 1).cumsum(1)
        point = rows.draws.numbers * (ends[:, -1] + self.tail_share)
        is_past = ends > point[:, None]
        return np.where(
            is_past[:, -1], ids[rows.index, order[rows.index, is_past.argmax(1)]], -1
        )

    def admission(self) -> np.ndarray:
        """The error that puts the token on the list, or in the tail, as reported."""
        rows, token = self.rows, self.rows.own.token
        if rows.greedy:
            return rows.best - token
        ahead = (rows.head_shares * (rows.head > token[:, None])).sum(1)
        from_token_on = np.maximum(1 - ahead, rows.share(token))

        def by_mass(limit: Values) -> np.ndarray:
            nats = rows.temperature * (log_odds(1 - limit) - log_odds(from_token_on))
            return np.where(np.isnan(nats), np.inf, nats)

        # A token gets in by passing the last one, or when every filter gives way.
        longest = min(rows.top_k, MAX_LISTED)
        by_rank = np.maximum(rows.head[:, longest - 1], rows.min_p_edge) - token
        listed, kept = (
            np.minimum(last - token, np.maximum(by_rank, by_mass(limit)))
            for last, limit in ((self.last, self.listed_share), (self.edge, rows.top_p))
        )
        if not rows.contract.has_tail:
            listed = kept  # Other executors may list more than ours does.
        unlisted = np.minimum(token - self.best_cut, -by_mass(self.listed_share))
        in_tail = np.where(
            rows.tail_weight != DROPPED, np.maximum(kept, unlisted), np.inf
        )
        return np.where(
            token > -np.inf, np.where(rows.is_listed, listed, in_tail), np.inf
        )

    def exchange(self) -> np.ndarray:
        """The error that gives the executor's list instead: the mean, by share, of
        how far past the edge each token is that only one of the two lists has."""
        rows = self.rows
        is_cut_by_min_p = self.best_cut < rows.min_p_edge
        way_out = np.where(is_cut_by_min_p, rows.min_p_edge, self.best_cut)[:, None]
        way_in = np.where(is_cut_by_min_p, rows.min_p_edge, self.last)[:, None]
        # Tokens with equal logprobs are alike here, so no ids need to be matched.
        theirs = rows.kept_ids
        is_shared = theirs >= self.last[:, None]
        signed = rows.share(theirs) * np.where(is_shared, np.float32(-1), np.float32(1))
        ours = rows.head_shares * self.is_listed
        past = np.where(is_shared, theirs - way_out, way_in - theirs)
        total = np.nansum(ours * (rows.head - way_out), 1) + np.nansum(signed * past, 1)
        share = ours.sum(1) + signed.sum(1)
        mean = np.where(share > _LEAST_SHARE, np.abs(total) / share, 0)
        has_lost_tail = (rows.tail_weight == DROPPED) & (
            self.tail_share > 1 - LISTED_MASS
        )
        return np.where(has_lost_tail | (self.best_cut == -np.inf), np.inf, mean)


def _draw_order(ids: np.ndarray) -> np.ndarray:
    """Integers that sort as the ids do when they are strings."""
    digits = np.ones(ids.shape, dtype=np.int8)
    for power in _POWERS_OF_TEN[1:7]:
        digits += ids >= power
    return ids * _POWERS_OF_TEN[::-1].take(digits) * 8 + digits
