# SPDX-License-Identifier: Apache-2.0
"""What may be assumed about how an answer with no artifact was drawn."""

from collections.abc import Mapping
from typing import Any

from vllm_verify.scores.measurements import DrawAssumption, Filters
from vllm_verify.verdicts import Draw
from vllm_verify.wire.request import SAMPLING_FIELDS

_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


def as_asked(rule: Any, draw: Draw) -> DrawAssumption:
    """The request, with this server's defaults. It decides whether to say `honest`."""
    filters = Filters.of(rule)
    is_seeded = draw is Draw.VLLM and filters.temperature > 0
    return DrawAssumption(filters, filters.temperature, is_seeded)


def as_any_engine_may(stated: Mapping[str, float]) -> DrawAssumption:
    """What holds for every exact sampler, whatever its defaults. It alone may convict
    an executor that has promised no profile."""
    _, _, hottest = SAMPLING_FIELDS["temperature"]
    temperature = float(stated.get("temperature", hottest))
    # Any filter may be ignored. Nor do engines agree on what a penalty does.
    are_off = all(stated.get(name) == SAMPLING_FIELDS[name][0] for name in _PENALTIES)
    return DrawAssumption(Filters(temperature), temperature, exempts_seen=not are_off)
