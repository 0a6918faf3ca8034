# SPDX-License-Identifier: Apache-2.0
"""Lists of each kind of reference, from logits that are at hand."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vllm.v1.deterministic.measuring.lists import measure_lists
from vllm.v1.sample.measurements import unpack_lists
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.policy import Policy
from vllm_verify.references import Reference, Rendering
from vllm_verify.result import ValidationResponse
from vllm_verify.scores.lists import Lists
from vllm_verify.wire.request import Job

PROFILE = "0" * 64
VOCAB_SIZE = 49152


def lists_of(
    logits: torch.Tensor, ids: np.ndarray, columns: torch.Tensor, width: int | None
) -> Lists:
    """`ids` are the tokens of the logits' columns. With no `width`, as the engine's."""
    if width is None:
        own = unpack_lists(measure_lists(logits, columns).numpy())
        listed = np.where(own.ids < 0, -1, np.take_along_axis(ids, own.ids, 1))
        return replace(own, ids=listed, listed=None, listed_raw=None)
    logprobs = logits.log_softmax(1)
    top, places = logprobs.topk(width)
    token = logprobs.gather(1, columns)[:, 0].numpy()
    return Lists.of_raw(
        np.take_along_axis(ids, places.numpy(), 1), top.numpy(), token, VOCAB_SIZE
    )


@dataclass(kw_only=True)
class AtHand(Rendering, Reference):
    lists: Lists

    async def render(self, case: Job, request: dict[str, Any]) -> Rendering:
        return self

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        return self.lists


def at_hand(lists: Lists, prompt: list[int]) -> AtHand:
    return AtHand(
        prompt=prompt,
        prompt_length=len(prompt),
        vocabulary=None,
        vocab_size=VOCAB_SIZE,
        defaults={"temperature": 1},
        end_ids=frozenset([VOCAB_SIZE - 1]),
        profile=PROFILE,
        lists=lists,
    )


def judge_by(
    lists: Lists, prompt: list[int], body: dict[str, Any], policy: Policy
) -> ValidationResponse:
    reference = at_hand(lists, prompt)
    return asyncio.run(Judge(reference, policy).validate(body))


def response_of(tokens: list[int], prompt: list[int]) -> dict[str, Any]:
    choice = {
        "message": {"content": "-"},
        "finish_reason": "length",
        "token_ids": tokens,
    }
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
    return {"choices": [choice], "usage": usage}
