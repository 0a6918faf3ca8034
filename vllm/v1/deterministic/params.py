# SPDX-License-Identifier: Apache-2.0
"""What a request tells the sampler, beyond stock SamplingParams."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
import numpy as np

from vllm.v1.sample.deterministic_utils import DrawRule

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


RequestLogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class LogprobsQuery(NamedTuple):
    """Asks for the logprobs that the sampler would have reported with these tokens."""

    mode: str
    num_top: int


class GivenTokens(msgspec.Struct):
    """Someone else's answer. It travels in a private field, out of clients' reach."""

    tokens: list[int]
    listed: np.ndarray
    """[len(tokens), width] The ids to measure. Negative ones are padding."""
    in_prefill: bool = False
    """Whether the prompt already ends with all the tokens but the last. If not, they
    are forced one by one, for state that only decoding builds."""
    min_tokens: int = 0
    """The answer's own, since a prefill generates too few tokens to carry it."""
    forced: np.ndarray | None = None
    """[len(tokens)] For a prefill: the id that a thinking budget forces, or -1."""
    bare: bool = False
    """Whether to give the judge's lists, for an answer that has no artifact."""
    logprobs: LogprobsQuery | None = None

    def __deepcopy__(self, memo: dict) -> "GivenTokens":
        return self  # vLLM clones each request's parameters. Nothing changes these.


def draw_rule_of(params: "SamplingParams") -> DrawRule:
    # From the Python floats: the sampler's float32 would turn 0.7 into 0.699999988.
    return DrawRule.from_floats(
        params.temperature, params.top_p, params.top_k, params.min_p
    )


def is_measured(params: "SamplingParams | None") -> bool:
    return params is not None and params._given_tokens is not None


def is_measured_in_prefill(params: "SamplingParams | None") -> bool:
    given = params._given_tokens if params else None
    return given is not None and given.in_prefill


def first_measured_row(params: "SamplingParams", prompt_len: int) -> int | None:
    """The first prompt row that a prefill measures, so the cache cannot serve."""
    given = params._given_tokens
    if given is None or not given.in_prefill:
        return None
    return prompt_len - len(given.tokens)


def pad_ids(rows: list[list[int]]) -> np.ndarray:
    listed = np.full((len(rows), max(1, *map(len, rows))), -1, dtype=np.int32)
    for padded, ids in zip(listed, rows, strict=True):
        padded[: len(ids)] = ids
    return listed
