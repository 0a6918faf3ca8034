# SPDX-License-Identifier: Apache-2.0
"""What may be assumed about how an answer with no artifact was drawn."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_verify.wire.request import SAMPLING_FIELDS

_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


class DrawAssumption(NamedTuple):
    temperature: float
    is_seeded: bool = False
    """By stock vLLM's noise. Otherwise by any exact sampler."""

    @property
    def has_winner(self) -> bool:
        """Whether the logits fix the token."""
        return self.is_seeded or self.temperature == 0


def hottest_temperature(stated: Mapping[str, float]) -> float:
    """Where the request states none, an engine's default may be any."""
    _, _, hottest = SAMPLING_FIELDS["temperature"]
    return float(stated.get("temperature", hottest))


def may_have_penalties(stated: Mapping[str, float]) -> bool:
    """Unless each is stated to be off. Engines do not agree on what a penalty does, so
    one may have moved every token that has come before."""
    return any(stated.get(name) != SAMPLING_FIELDS[name][0] for name in _PENALTIES)
