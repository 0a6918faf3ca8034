# SPDX-License-Identifier: Apache-2.0
"""A request's filters, and the errors that explain the tokens of a bare answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Filters:
    """What cuts a distribution, and the temperature at which it does."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @classmethod
    def of(cls, sampling: Mapping[str, float]) -> "Filters":
        """From a request's fields. A filter that they leave out is off."""
        top_k = int(min(max(sampling.get("top_k") or 0, 0), 2**31))
        top_p, min_p = sampling.get("top_p") or 1.0, sampling.get("min_p") or 0.0
        return cls(sampling["temperature"], top_p, top_k, min_p)


class TokenErrors(NamedTuple):
    """[n] each, in nats: where the reported token stands under one way to draw."""

    least: np.ndarray
    most: np.ndarray
    """With a winner, the range of errors under which it is this token. With none, the
    tempered odds of the likelier tokens against the rest, without and with it."""
    admission: np.ndarray
    """With no winner, the error that gets it past the filters."""
