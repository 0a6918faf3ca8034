# SPDX-License-Identifier: Apache-2.0
"""How far the executor's kept set is from one that the filters could have given."""

import math
from collections.abc import Mapping

import numpy as np

from vllm.v1.sample.deterministic_utils import (
    LISTED_MASS,
    MAX_LISTED,
    TAIL,
    WEIGHT_SCALE,
    DrawRule,
)
from vllm.v1.sample.measurements import EDGE_SLACK_NATS, Measurements
from vllm.validation.contracts import get_contract
from vllm.validation.distance.gaps import capped, log_odds

# The share by which a tail's mass may differ, beyond the 1% a list may leave out.
TAIL_MASS_SLACK = 0.1


def support_error(
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    own: Measurements,
    rule: DrawRule,
    contract_version: str,
) -> float:
    """The probability that must move, under the worst of four faults.

    Args:
        weights: The executor's kept set.
        logprobs: The validator's, at every key that the executor listed.
        own: This position's row of Measurements.
        rule: The request's temperature and filters.
        contract_version: The artifact's.
    """
    if weights.keys() == {TAIL}:
        return 1.0
    kept = _KeptSet(
        weights, logprobs, own, rule, get_contract(contract_version).has_tail
    )
    faults = kept.misordered(), kept.too_few(), kept.too_many(), kept.wrong_tail()
    return min(max(faults), 1.0)


class _KeptSet:
    """All logprobs are the validator's. A share is of what min_p and top_k keep."""

    def __init__(
        self,
        weights: Mapping[str, int],
        logprobs: Mapping[str, float],
        own: Measurements,
        rule: DrawRule,
        tailed: bool,
    ) -> None:
        self.own, self.rule, self.tailed = own, rule, tailed
        self.temperature = float(rule.temperature)
        self.top_p, self.top_k = float(rule.top_p or 1), rule.top_k or math.inf
        self.tail_weight = weights.get(TAIL)

        ids = [key for key in weights if key != TAIL]
        self.kept = np.sort([logprobs[key] for key in ids])[::-1]
        self.listed = np.array([v for key, v in logprobs.items() if key != TAIL])
        is_kept = own.head_ids[:, None] == np.array(ids, dtype=np.int64)
        self.left_out = own.head[~is_kept.any(axis=1)]
        self.mass = self.share(self.kept)
        self.min_p_edge = own.head[0] + self.temperature * np.log(
            float(rule.min_p or 0)
        )

    def share(self, logprobs: np.ndarray) -> float:
        return float(np.exp((logprobs - self.own.survivors) / self.temperature).sum())

    def left_out_above(self, edge: np.ndarray, spare: float = 0) -> float:
        above = self.left_out[self.left_out > edge]
        if not len(above):
            return 0.0
        excess = self.share(above) - len(above) * self.share(edge) - spare
        return capped(excess, above[0] - edge)

    def shortfall(self, share: float, target: float) -> float:
        if share >= target:
            return 0.0
        nats = self.temperature * (log_odds(target) - log_odds(share))
        return capped(target - share, math.inf if math.isnan(nats) else nats)

    def survivors_range(self) -> tuple[float, float]:
        """top_p is a share of the survivors, which honest parties count differently."""
        head, edge = self.own.head[: self.rule.top_k], self.min_p_edge
        near = np.abs(head - edge) < EDGE_SLACK_NATS
        near[0] = False
        least = 1 - self.share(head[near & (head >= edge)])
        most = 1 + self.share(head[near & (head < edge)])
        if not self.tailed:
            # Other executors may list more than the survivors, or stop at MAX_LISTED.
            most = max(most, self.share(self.listed))
            if len(self.listed) >= MAX_LISTED:
                least = min(least, self.share(self.listed))
        return least, most

    def misordered(self) -> float:
        """A token is left out that is likelier than one that is kept."""
        return self.left_out_above(self.kept[-1])

    def too_few(self) -> float:
        """No filter ends the list this early. The one that comes nearest counts."""
        has_tail = self.tail_weight is not None
        count = len(self.kept)
        if count >= self.top_k or (count >= MAX_LISTED and has_tail == self.tailed):
            return 0.0
        spare = 1 - LISTED_MASS if has_tail else 0
        target = self.top_p * (1 - spare) * self.survivors_range()[0]
        error = self.shortfall(self.mass, target)
        if self.rule.min_p:
            error = min(error, self.left_out_above(self.min_p_edge, spare))
        return error

    def too_many(self) -> float:
        """Some filter would have dropped the last token."""
        longest = min(self.top_k, MAX_LISTED if self.tailed else math.inf)
        errors = [self.share(self.kept[int(min(longest, len(self.kept))) :])]
        last, edge = self.kept[-1], self.min_p_edge
        if last < edge:
            errors.append(capped(self.share(edge) - self.share(last), edge - last))
        target = min(self.top_p, LISTED_MASS) if self.tailed else self.top_p
        before = self.share(self.kept[:-1]) / self.survivors_range()[1]
        # By the remainders, since `before` rounds to 1 long before they reach 0.
        errors.append(self.shortfall(max(1 - before, self.share(last)), 1 - target))
        return max(errors)

    def wrong_tail(self) -> float:
        if not self.tailed:
            return 0.0
        tail = self.share(self.own.tail)
        if self.tail_weight is None:  # What the head leaves out is counted above.
            tail -= self.share(self.left_out)
        tail = tail / (self.mass + tail) if tail > 0 else 0.0
        claimed = max(self.tail_weight or 0, 0.5) / WEIGHT_SCALE
        low, high = sorted((tail, claimed))
        return self.shortfall(low * (1 + TAIL_MASS_SLACK) + 1 - LISTED_MASS, high)
