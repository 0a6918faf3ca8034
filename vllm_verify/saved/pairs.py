# SPDX-License-Identifier: Apache-2.0
"""Reads pairs of recorded top logprobs: one answer, as two engines computed it."""

from itertools import takewhile
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct, ValidationError, convert

from vllm_verify.saved.executors import Executor, find_executor
from vllm_verify.saved.records import Failure, Place
from vllm_verify.scores.arrays import uncertainty
from vllm_verify.scores.errors import logprob_errors
from vllm_verify.wire.logprobs import LOGPROB_FLOOR


class _Entry(Struct, gc=False):
    token: str | int
    logprob: float


class _Position(Struct, gc=False):
    token: str | int
    top_logprobs: Annotated[list[_Entry], Meta(max_length=1024)]

    def listed(self) -> dict[str | int, float]:
        return {
            e.token: e.logprob for e in self.top_logprobs if e.logprob > LOGPROB_FLOOR
        }


class _Recorded(Struct):
    executor: Annotated[list[_Position], Meta(min_length=1)]
    validator: Annotated[list[_Position], Meta(min_length=1)]
    executor_name: str | int | None = None
    temperature: Annotated[float, Meta(gt=0, le=2)] = 1
    """What the logprobs were divided by, if they are processed ones."""


def _content(side: Any) -> Any:
    match side:
        case {"choices": [{"logprobs": {"content": content}}]}:
            return content
    return side


class Pair(NamedTuple):
    place: Place
    logprob_error: np.ndarray
    uncertainty: np.ndarray
    executor: Executor


@np.errstate(all="ignore")
def read_pair(place: Place, fields: dict[str, Any]) -> Pair | Failure:
    try:
        sides = {name: _content(value) for name, value in fields.items()}
        recorded = convert(sides, _Recorded, strict=False)
    except ValidationError as error:
        return Failure(place, f"{error}.".replace("`$.", "`"))
    # After another token the two have other contexts, and so nothing to compare.
    both = zip(recorded.executor, recorded.validator, strict=False)
    shared = list(takewhile(lambda pair: pair[0].token == pair[1].token, both))
    if not shared:
        return Failure(place, "The two answers begin with different tokens.")
    width = max(2, *(len(own.top_logprobs) for _, own in shared))
    table = np.full((2, len(shared), width), -np.inf)
    for row, (executor, validator) in enumerate(shared):
        claimed, own = executor.listed(), validator.listed()
        common = sorted(own.keys() & claimed.keys(), key=lambda token: -own[token])
        table[:, row, : len(common)] = [
            [side[t] for t in common] for side in (own, claimed)
        ]
    table *= recorded.temperature
    errors, unsure = logprob_errors(*table), np.nan_to_num(uncertainty(table[0], 1))
    name = recorded.executor_name
    return Pair(place, errors, unsure, find_executor(name, None, place.file))
