# SPDX-License-Identifier: Apache-2.0
"""All that the judge needs of the real model: a short list for each position."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.measurements import Filters
from vllm_verify.wire.logprobs import LOGPROB_FLOOR

# No model that is served has more tokens.
LARGEST_VOCABULARY = 2**19
# A sum of rounded probabilities is no nearer to 1 than this.
_ROUNDING = 1e-5


class Tail(NamedTuple):
    """The tokens that a list leaves out, as crowds of equally likely ones."""

    levels: np.ndarray
    log_counts: np.ndarray
    """[n, crowds] each"""

    def log_mass(self, temperature: float) -> np.ndarray:
        return log_sum(self.levels / temperature + self.log_counts)


@dataclass(frozen=True)
class Lists:
    """Logprobs are before temperature. Those of one row may share any offset."""

    ids: np.ndarray
    logprobs: np.ndarray
    """[n, width] The likeliest tokens, in order. Padded with -1 and -inf."""
    token: np.ndarray
    """[n] The reported token's logprob. NaN only if the list lacks it too."""
    ceiling: np.ndarray
    """[n] No token that the list leaves out is likelier."""
    tails: tuple[Tail, ...]
    """The extremes of what the tail may be, or only the one that it is."""
    is_shaped: bool = False
    """Whether the request's penalties, bias and masks have been applied."""
    blur: float = 0.0
    """How far a token of the tail may be from its crowd's level."""
    is_filtered: bool = False
    """Whether the filters have been too, so that the lightest tail is all kept."""
    listed: np.ndarray | None = None
    listed_raw: np.ndarray | None = None
    """[n, any] For the ids that were asked for, if more is known than the list says:
    with the request's penalties and bias, and without."""

    @classmethod
    @np.errstate(all="ignore")
    def of_raw(
        cls,
        ids: np.ndarray,
        logprobs: np.ndarray,
        token: np.ndarray,
        vocab_size: int = LARGEST_VOCABULARY,
    ) -> Self:
        """From the model's own top logprobs, in any order."""
        ids, logprobs = _in_order(ids, logprobs)
        return cls._of(ids, logprobs, token, vocab_size, 1, 0)

    @classmethod
    @np.errstate(all="ignore")
    def of_processed(
        cls,
        ids: np.ndarray,
        logprobs: np.ndarray,
        token: np.ndarray,
        filters: Filters,
        vocab_size: int = LARGEST_VOCABULARY,
    ) -> Self:
        """From top logprobs after the penalties, the temperature and `filters`. A
        token that those cut has -inf, or vLLM's -9999."""
        ids, logprobs = _in_order(ids, logprobs)
        token = np.where(token > LOGPROB_FLOOR, token, np.nan)
        is_cut = filters.temperature and filters != Filters(filters.temperature)
        cut = 1 / filters.top_p - 1 if filters.top_p < 1 else float(bool(is_cut))
        # The last token that top_k keeps may be as likely as any that it cuts.
        is_full = (ids >= 0).sum(1) >= (filters.top_k or np.inf)
        cuts = np.where(is_full, 1, max(cut, filters.min_p))
        own = cls._of(ids, logprobs, token, vocab_size, filters.temperature or 1, cuts)
        return replace(own, is_shaped=True, is_filtered=True)

    @classmethod
    def _of(
        cls,
        ids: np.ndarray,
        logprobs: np.ndarray,
        token: np.ndarray,
        vocab_size: int,
        temperature: float,
        cut: np.ndarray | float,
    ) -> Self:
        last = np.where(ids >= 0, logprobs, np.inf).min(1)
        rest = 1 - np.exp(logprobs).sum(1)
        least, most = np.log(
            [(rest - _ROUNDING).clip(min=0), rest.clip(min=0) + _ROUNDING + cut]
        )
        ceiling = np.minimum(last, most)
        tails = tuple(
            Tail(temperature * level[:, None], (mass - level)[:, None])
            for mass in (least, most)
            for level in (ceiling, np.minimum(most - np.log(vocab_size), ceiling))
        )
        scaled = (temperature * values for values in (logprobs, token, ceiling))
        return cls(ids, *scaled, tails=tails)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.token)

    def token_at_most(self) -> np.ndarray:
        return np.where(np.isnan(self.token), self.ceiling, self.token)

    @np.errstate(all="ignore")
    def log_chances(self, temperature: float) -> np.ndarray:
        """[n] Of the reported token, at most, with no filter."""
        total = log_sum(self.logprobs / temperature)
        total = np.logaddexp(total, self.tail_range(temperature)[0])
        return np.fmin(self.token_at_most() / temperature - total, 0)

    def lowered(self, entries: np.ndarray, token: np.ndarray) -> Self:
        """By penalties, which may have taken any share of the tail too."""
        ids, logprobs = _in_order(self.ids, self.logprobs - entries)
        empty = Tail(*np.full((2, len(self), 1), -np.inf))
        return replace(
            self,
            ids=ids,
            logprobs=logprobs,
            token=self.token - token,
            tails=(*self.tails, empty),
        )

    def without(self, is_exempt: np.ndarray) -> Self:
        """The draw among the other entries. The tail stays as heavy as it may be."""
        if not is_exempt.any():
            return self
        ids, logprobs = _in_order(self.ids, np.where(is_exempt, -np.inf, self.logprobs))
        return replace(self, ids=ids, logprobs=logprobs)

    def rows(self, block: slice) -> Self:
        arrays = {
            k: v[block] for k, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        tails = tuple(Tail(*(array[block] for array in tail)) for tail in self.tails)
        return replace(self, tails=tails, **arrays)  # type: ignore[arg-type]

    def tail_range(self, temperature: float) -> tuple[np.ndarray, np.ndarray]:
        """[n] each: the least and the most log mass, at that temperature."""
        masses = np.array([tail.log_mass(temperature) for tail in self.tails])
        return masses.min(0), masses.max(0)

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """The logprobs of [n, any] ids, or -inf where the list lacks them."""
        is_same = self.ids.T[:, None] == ids.T
        return np.where(is_same, self.logprobs.T[:, None], -np.inf).max(0).T


def _in_order(ids: np.ndarray, logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logprobs = np.where((ids >= 0) & (logprobs > LOGPROB_FLOOR), logprobs, -np.inf)
    order = np.argsort(-logprobs, axis=1, kind="stable")
    ids, logprobs = (np.take_along_axis(a, order, 1) for a in (ids, logprobs))
    # By columns: numpy is many times slower along a short row.
    ids, logprobs = np.asfortranarray(ids), np.asfortranarray(logprobs)
    return np.where(logprobs > -np.inf, ids, -1), logprobs
