# SPDX-License-Identifier: Apache-2.0
"""Reads pairs of recorded top logprobs: one answer, as two engines computed it."""

from itertools import takewhile
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from vllm_verify.saved.executors import Executor, find_executor
from vllm_verify.saved.records import Failure, Place
from vllm_verify.scores.arrays import uncertainty
from vllm_verify.scores.errors import logprob_errors
from vllm_verify.wire.logprobs import LOGPROB_FLOOR


class _Entry(BaseModel):
    token: str | int
    logprob: float


class _Position(BaseModel):
    token: str | int
    top_logprobs: list[_Entry] = Field(max_length=1024)

    def listed(self) -> dict[str | int, float]:
        return {
            e.token: e.logprob for e in self.top_logprobs if e.logprob > LOGPROB_FLOOR
        }


def _content(side: Any) -> Any:
    match side:
        case {"choices": [{"logprobs": {"content": content}}]}:
            return content
    return side


_Side = Annotated[list[_Position], BeforeValidator(_content), Field(min_length=1)]


class _Recorded(BaseModel):
    executor: _Side
    validator: _Side
    executor_name: str | int | None = None
    temperature: float = Field(default=1, gt=0, le=2)
    """What the logprobs were divided by, if they are processed ones."""


class Pair(NamedTuple):
    place: Place
    logprob_error: np.ndarray
    uncertainty: np.ndarray
    executor: Executor


@np.errstate(all="ignore")
def read_pair(place: Place, fields: dict[str, Any]) -> Pair | Failure:
    try:
        recorded = _Recorded.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"])) or "the record"
        return Failure(place, f"`{path}`: {problem['msg']}.")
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
