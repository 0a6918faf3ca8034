# SPDX-License-Identifier: Apache-2.0
"""Tells a request that was rewritten on its way from an executor that disobeyed it.

This is the part that needs no server: the seed, the sampling values and the length.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vllm.v1.sample.deterministic_utils import is_decimal
from vllm.validation.wire.artifact import Artifact
from vllm.validation.wire.commitment import committed
from vllm_verify.differences import Difference
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.request import SAMPLING_FIELDS, SentRequest

_FILTERS = ("top_k", "top_p", "min_p")
_SEED = re.compile(r"0|-?[1-9][0-9]{0,18}")


def as_executed(
    request: SentRequest, artifact: Artifact
) -> tuple[SentRequest, list[Difference]]:
    """The request to hold the artifact to. It has the executor's value wherever a
    rewrite explains one, so such a difference has nothing to excuse."""
    if request.profile:
        return request, []
    received, differences = committed(artifact.setup), []

    is_rounded = _is_seed_rounded(request, artifact)
    is_rewritten = received is not None and received["seed"] == artifact.seed
    if artifact.seed != str(request.seed) and (is_rounded or is_rewritten):
        difference = _ROUNDED if is_rounded else rewritten("seed")
        if _SEED.fullmatch(artifact.seed) and -(2**63) <= int(artifact.seed) < 2**63:
            seed = int(artifact.seed)
            request = replace(request, seed=seed).of_choice(request.choice)
            differences.append(difference)
        elif is_rounded:
            raise CheckFailed(difference.reason, difference.detail)

    # A gateway may serve `n` choices by as many requests, or take one out of several.
    got_n = request.n > 1 and (received or {}).get("n") == str(request.n)
    if artifact.choice != request.choice and not got_n:
        request = request.of_choice(artifact.choice)
        differences.append(rewritten("n"))

    sampling, declared = dict(request.sampling), declared_sampling(artifact.sampling)
    for name in contradicted(request.sampling, artifact):
        if received is None:
            is_rewritten = _as_binary32(sampling[name]) == _as_binary32(declared[name])
        else:
            text = received.get(name)
            is_rewritten = not (
                text and is_decimal(text) and float(text) == sampling[name]
            )
        if is_rewritten:
            del sampling[name]
            differences.append(rewritten(name))

    limit = request.max_tokens
    is_too_long = limit is not None and len(artifact.positions) > limit
    if is_too_long and received and received.get("max_tokens") != str(limit):
        limit = None
        differences.append(rewritten("max_tokens"))
    return replace(request, sampling=sampling, max_tokens=limit), differences


def rewritten(part: str) -> Difference:
    return Difference(
        Reason.REQUEST_DIFFERS,
        f"The request that the executor says it got differs from this one in `{part}`.",
    )


def contradicted(expected: Mapping[str, float], artifact: Artifact) -> list[str]:
    """The `expected` sampling values that are not the artifact's."""
    declared = declared_sampling(artifact.sampling)
    moot = _FILTERS if declared["temperature"] == 0 else ()
    return [
        name
        for name in SAMPLING_FIELDS
        if name in expected
        and name not in moot
        and float(expected[name]) != declared[name]
    ]


def declared_sampling(sampling: Mapping[str, Any]) -> dict[str, float]:
    values = {
        name: float(sampling.get(name) or off)
        for name, (off, _, _) in SAMPLING_FIELDS.items()
    }
    return {**values, "top_k": max(values["top_k"], 0)}


_ROUNDED = Difference(
    Reason.SEED_ROUNDED,
    "The two seeds differ only by rounding to binary64; one was re-encoded.",
)


def _is_seed_rounded(request: SentRequest, artifact: Artifact) -> bool:
    """A tool that holds JSON numbers as binary64 changes a seed above 2^53."""
    return (
        abs(request.seed) >= 2**53
        and is_decimal(artifact.seed)
        and float(artifact.seed) == float(request.seed)
    )


@np.errstate(over="ignore")
def _as_binary32(value: float) -> np.float32:
    return np.float32(value)
