# SPDX-License-Identifier: Apache-2.0
"""Stage 2 for an answer with no artifact: its scores under each draw, and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vllm_verify.evidence.betting import Judgement, judge_gains
from vllm_verify.evidence.rarity import Rarity
from vllm_verify.evidence.report import failure_of, report_of
from vllm_verify.policies.policy import Policy, is_outlier
from vllm_verify.result import DistanceReport
from vllm_verify.scores.arrays import ScoreArrays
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
    policy: Policy
    columns: ScoreArrays
    rarity: Rarity | None = None
    """Where the logits do not fix the token."""
    own_bets: Sequence[tuple[str, np.ndarray]] = ()
    """Those that no policy lists: what each is on, and its log gains."""

    @classmethod
    def of(
        cls,
        token_errors: TokenErrors,
        temperature: float,
        policy: Policy,
        is_seeded: bool = False,
        num_doubtful: int = 0,
    ) -> "BareScores":
        """Nobody bets where `token_errors` are NaN, or on the worst few."""
        table = np.array(token_errors, dtype=np.float64)
        if num_doubtful:
            worst = np.argsort(-(table[0] + table[2]))  # NaN goes last.
            table[:, worst[:num_doubtful]] = np.nan
        blank = ScoreArrays.blank(table.shape[1])
        if temperature and not is_seeded:
            rarity = Rarity.of(TokenErrors(*table), temperature, policy.noise)
            bets = [("rarity", gains) for gains in rarity.log_gains()]
            return cls(policy, blank, rarity, bets)
        errors = table[:2] / rivalry(temperature)
        least, most = errors.clip(-LARGEST_ERROR, LARGEST_ERROR)
        columns = blank._replace(
            draw_gap=greedy_gap(least.clip(min=0)),
            least_error=least,
            most_error=most,
            centring_error=least * 0,
        )
        return cls(policy, columns)

    @property
    def log10_evidence(self) -> float:
        wealth = np.array([gains.sum() for _, gains in self._bets])
        return float((log_sum(wealth) - math.log(len(wealth))) / math.log(10))

    def judge(self) -> Judgement:
        if self.rarity is None:
            outlier = self.policy.outlier(self.columns)
        else:
            rarest = np.nanmin(self.rarity.high, initial=0)
            outlier = "rarity" if is_outlier(rarest, len(self.rarity.high)) else None
        gamblers, gains = zip(*self._bets, strict=True)
        return judge_gains(np.array(gains), list(gamblers), outlier, self.policy)

    @cached_property
    def _bets(self) -> list[tuple[str, np.ndarray]]:
        """A gambler with nothing to bet on would only dilute the others."""
        policy, has_winner = self.policy, self.rarity is None
        subjects = {"draws"} if has_winner else set()
        if not np.isnan(self.columns.logprob_error).all():
            subjects.add("logprobs")
        bets = list(zip(policy.gamblers(), policy.log_gains(self.columns), strict=True))
        placed = [bet for bet in bets if bet[0] in subjects] or bets[:has_winner]
        own = [(on, policy.capped(gains).astype(float)) for on, gains in self.own_bets]
        return placed + own


def report_bare(
    scores: Sequence[BareScores],
    counts: bool,
    texts: list[str] | None,
    unexplained: CheckFailed,
) -> tuple[DistanceReport, CheckFailed | None]:
    """The last of `scores` may convict. If the first fails alone, the result is
    `unexplained`."""
    asked, judgements = scores[0], [each.judge() for each in scores]
    first, last = judgements[0], judgements[-1]
    report = report_of(asked.columns, last, asked.policy, counts, texts)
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
