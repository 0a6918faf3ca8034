# SPDX-License-Identifier: Apache-2.0
"""Stage 2 for an answer with no artifact: its scores under each draw, and a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_verify.evidence.betting import Judgement, judge_gains
from vllm_verify.evidence.rarity import BETS, Rarity
from vllm_verify.evidence.report import failure_of, report_of
from vllm_verify.policies.policy import Policy, is_outlier
from vllm_verify.result import DistanceReport
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.scores.draw_assumptions import DrawAssumption
from vllm_verify.scores.errors import LARGEST_ERROR, logprob_errors, rivalry
from vllm_verify.scores.gaps import greedy_gap, log_sum
from vllm_verify.scores.measurements import TokenErrors
from vllm_verify.verdicts import CheckFailed, Reason, Verdict
from vllm_verify.wire.logprobs import LOGPROB_FLOOR

# The TokenErrors of a token that the request's masks forbid.
RULED_OUT = np.array([[np.inf], [np.inf], [0]])
_SCALES = 0.05, 2.0


@dataclass(frozen=True)
class BareScores:
    columns: ScoreArrays
    rarity: Rarity | None
    """For a DrawAssumption with no winner."""
    own_bets: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For a seeded one: the log gains of the bets that no policy lists."""
    _gains: list[tuple[Policy, np.ndarray]] = field(
        default_factory=list, init=False, repr=False, compare=False
    )

    def log_gains(self, policy: Policy) -> np.ndarray:
        """[gambler, position], in the order of `gamblers`."""
        for known, gains in self._gains:
            if known is policy:
                return gains
        self._gains.append((policy, gains := self._log_gains(policy)))
        return gains

    def _log_gains(self, policy: Policy) -> np.ndarray:
        gains = policy.log_gains(self.columns)[self._bets(policy)]
        if self.own_bets:
            return np.vstack((gains, *map(policy.capped, self.own_bets.values())))
        if self.rarity is None:
            return gains
        return np.concatenate((gains, policy.capped(self.rarity.log_gains())))

    @classmethod
    def of(
        cls,
        token_errors: TokenErrors,
        draw: DrawAssumption,
        policy: Policy,
        num_doubtful: int = 0,
    ) -> "BareScores":
        """Nobody bets where `token_errors` are NaN, or on the worst few."""
        table = np.array(token_errors, dtype=np.float64)
        if num_doubtful:
            worst = np.argsort(-(table[0] + table[2]))  # NaN goes last.
            table[:, worst[:num_doubtful]] = np.nan
        blank = ScoreArrays.blank(table.shape[1])
        if not draw.has_winner:
            return cls(
                blank, Rarity.of(TokenErrors(*table), draw.temperature, policy.noise)
            )
        errors = table[:2] / rivalry(draw.temperature)
        least, most = errors.clip(-LARGEST_ERROR, LARGEST_ERROR)
        columns = blank._replace(
            draw_gap=greedy_gap(least.clip(min=0)),
            least_error=least,
            most_error=most,
            centring_error=least * 0,
        )
        return cls(columns, None)

    def log10_evidence(self, policy: Policy) -> float:
        wealth = self.log_gains(policy).sum(1)
        return float((log_sum(wealth) - math.log(len(wealth))) / math.log(10))

    def judge(self, policy: Policy) -> Judgement:
        gamblers: list[str] = [policy.bets[row].on for row in self._bets(policy)]
        gamblers += self.own_bets
        if self.rarity is None:
            outlier = policy.outlier(self.columns)
        else:
            gamblers += ["rarity"] * len(BETS)
            rarest = np.nanmin(self.rarity.high, initial=0)
            outlier = "rarity" if is_outlier(rarest, len(self.rarity.high)) else None
        return judge_gains(self.log_gains(policy), gamblers, outlier, policy)

    def _bets(self, policy: Policy) -> list[int]:
        """A gambler with nothing to bet on would only dilute the others."""
        subjects = {"draws"} if self.rarity is None else set()
        if not np.isnan(self.columns.logprob_error).all():
            subjects.add("logprobs")
        rows = [row for row, bet in enumerate(policy.bets) if bet.on in subjects]
        return rows or [0] * (self.rarity is None)


def report_bare(
    scores: Sequence[BareScores],
    policy: Policy,
    counts: bool,
    texts: list[str] | None,
    unexplained: CheckFailed,
) -> tuple[DistanceReport, CheckFailed | None]:
    """The last of `scores` may convict. If the first fails alone, the result is
    `unexplained`."""
    asked, judgements = scores[0], [each.judge(policy) for each in scores]
    first, last = judgements[0], judgements[-1]
    report = report_of(asked.columns, last, policy, counts, texts)
    if report.positions and asked.rarity is not None:
        chances = np.exp(asked.rarity.high).tolist()
        report.positions.rarity = [None if np.isnan(u) else u for u in chances]
    if len(scores) == 1:
        return report, failure_of(last, counts)

    report.log10_evidence_as_asked = first.log10_evidence
    if last.verdict is Verdict.FRAUD:
        return report, failure_of(last, counts)
    if first.verdict is not Verdict.HONEST:
        report.verdict = Verdict.INCONCLUSIVE
        if first.leading_score == "logprobs":
            detail = "The reported logprobs are not this model's."
            return report, CheckFailed(Reason.DISTANCE_SUSPECT, detail)
        return report, unexplained
    # The stricter assumption has found the answer honest, so chance explains the rest.
    report.verdict = Verdict.HONEST
    return report, failure_of(first, counts)


def logprob_scores(
    claimed: np.ndarray,
    readings: Sequence[tuple[np.ndarray, float | None]],
) -> ScoreArrays:
    """A server reports raw logprobs or processed ones, and does not say which. Each
    reading is our logprobs, and the temperature that theirs are at, or None for any.
    The one that fits best counts."""
    best, columns = np.inf, ScoreArrays.blank(len(claimed))
    for own, scale in readings if claimed.size else ():
        usable = (claimed > LOGPROB_FLOOR) & (own > LOGPROB_FLOOR)
        ours = np.where(usable, own, -np.inf)
        # Filters renormalise, so only the gaps to the likeliest entry compare.
        first = ours.argmax(1)[:, None]
        theirs, gaps = (
            np.where(usable, values - np.take_along_axis(values, first, 1), 0)
            for values in (claimed, own)
        )
        if scale is None:
            scale = np.clip(np.abs(gaps).sum() / np.abs(theirs).sum(), *_SCALES)
        compared = np.maximum(usable.sum(1) - 1, 0)
        mae = np.abs(theirs * scale - gaps).sum(1) / compared
        if (mean := np.nansum(mae) / np.count_nonzero(compared)) < best:
            errors = logprob_errors(ours, claimed * scale)
            best, columns = mean, columns._replace(mae=mae, logprob_error=errors)
    return columns
