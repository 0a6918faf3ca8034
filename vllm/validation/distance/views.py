# SPDX-License-Identifier: Apache-2.0
"""What may be assumed about how an answer with no artifact was drawn."""

from collections.abc import Mapping

from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.measurements import View
from vllm.validation.contracts import Draw
from vllm.validation.wire.request import SAMPLING_FIELDS

_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


def as_asked(rule: DrawRule, draw: Draw) -> View:
    """The request, with this server's defaults. It decides whether to say `honest`."""
    is_seeded = draw is Draw.VLLM and not rule.greedy
    return View(rule, float(rule.temperature), is_seeded)


def as_any_engine_may(stated: Mapping[str, float]) -> View:
    """What holds for every exact sampler, whatever its defaults. It alone may convict
    an executor that has promised no profile."""
    _, _, hottest = SAMPLING_FIELDS["temperature"]
    temperature = float(stated.get("temperature", hottest))
    # Not every engine knows top_k or min_p, and llama.cpp filters before it tempers.
    filters = DrawRule.from_floats(
        temperature and max(temperature, 1.0), stated.get("top_p", 1.0)
    )
    # Nor do engines agree on what a penalty does, unless it is off.
    are_off = all(stated.get(name) == SAMPLING_FIELDS[name][0] for name in _PENALTIES)
    return View(filters, temperature, frees_seen=not are_off)
