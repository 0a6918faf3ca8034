# SPDX-License-Identifier: Apache-2.0
"""A sequential test that restarts at every answer, with one bound for all time.

Each answer brings an e-value E: a number whose expectation, given the answers before
it, is at most 1 while all is well. A budget of 1 is split among gamblers, one for
each answer at which the trouble may start and each share of answers that it may
touch. From their start on, every answer multiplies a gambler's wealth by
`1 - share + share * E`. The total, with the budget not yet handed out, is a
nonnegative supermartingale that starts at 1, so by Ville's inequality it ever reaches
1 / bound with probability at most `bound`.

This is the Shiryaev-Roberts statistic, with start weights that sum to 1.
"""

import math

from pydantic import BaseModel, Field

# Share of answers -> its part of the budget. At a share of 0.1, a clean answer
# costs at most a tenth of the wealth, however far below 1 its e-value is.
SHARES = {1.0: 0.6, 0.3: 0.1, 0.1: 0.1, 0.01: 0.1, 0.001: 0.1}

# Near 1 / ln(n), which leaves the most to a start at n, for n from 10^3 to 10^6.
_DECAY = 1 / 8
# Keeps the numbers finite. To give up wealth cannot raise a false alarm.
_LOG10_CAP = 150


def unspent(answers: int) -> float:
    """The budget that is left for starts after this many answers."""
    return (answers + 1) ** -_DECAY


class Alarm(BaseModel):
    answers: int = 0
    wealth: list[float] = Field(default_factory=lambda: [0.0] * len(SHARES))
    """For each share, the sum over all starts so far."""
    log10_peak: float = 0.0
    raised_at: int | None = None
    """The answer, counted from 1, at which the total first reached the threshold."""
    is_raised: bool = False
    """From the threshold until the total is back below 1, so that it does not flap."""
    stake: float = 1.0
    """Its part of a budget that it shares with other alarms."""

    @classmethod
    def early(cls) -> "Alarm":
        """With half of its budget on trouble in every answer from the first."""
        return cls(wealth=[float(share == 1) for share in SHARES], stake=0.5)

    def add(self, log10_e_value: float, log10_threshold: float) -> None:
        if math.isnan(log10_e_value):
            raise ValueError("the e-value is not a number")
        e_value = 10.0 ** min(float(log10_e_value), _LOG10_CAP)
        start = unspent(self.answers) - unspent(self.answers + 1)
        self.wealth = [
            min((held + part * start) * (1 - share + share * e_value), 10.0**_LOG10_CAP)
            for held, (share, part) in zip(self.wealth, SHARES.items(), strict=True)
        ]
        self.answers += 1
        total = self.log10_total
        self.log10_peak = max(self.log10_peak, total)
        self.is_raised = total >= (0 if self.is_raised else log10_threshold)
        if self.is_raised and self.raised_at is None:
            self.raised_at = self.answers

    @property
    def log10_total(self) -> float:
        return math.log10(self.stake * (sum(self.wealth) + unspent(self.answers)))

    def give_away(self, share: float) -> float:
        """A stake for other alarms. It is no more than this one gives up, so the sum
        of their totals is still a supermartingale."""
        given = share * self.stake * unspent(self.answers)
        self.stake *= 1 - share
        return given
