# SPDX-License-Identifier: Apache-2.0
"""Answers that reach each part of measuring, and one prefill step with no engine."""

from collections.abc import Callable
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.measuring.masks import AnswerMasks
from vllm.v1.deterministic.measuring.measurer import Measurer
from vllm.v1.deterministic.measuring.memory import CHUNK_POSITIONS
from vllm.v1.deterministic.params import GivenTokens, LogprobsQuery
from vllm.v1.deterministic.step import Step

_BARE = {"bare": True}
_SHAPED: dict[str, Any] = {
    **{"repetition_penalty": 1.1, "frequency_penalty": 0.2, "logit_bias": {5: 1.0}},
    **{"stop_token_ids": [7], "structured_outputs": SimpleNamespace()},
}
_PROCESSED = {"logprobs": LogprobsQuery("processed_logprobs", 5)}
# By name: the request's fields, and its GivenTokens'.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "bare": ({}, _BARE),
    "bare, with penalties and a grammar": (_SHAPED, _BARE),
    "contract": ({}, {}),
    "contract, greedy": ({"temperature": 0}, {}),
    "contract, top_k 20": ({"temperature": 0.7, "top_k": 20}, {}),
    "contract, min_p": ({"temperature": 0.7, "min_p": 0.01}, {}),
    "contract, top_p 0.95": ({"top_p": 0.95}, {}),
    "contract, with every processor": ({**_SHAPED, "top_p": 0.9, "min_p": 1e-6}, {}),
    "enforced, raw": ({}, {"logprobs": LogprobsQuery("raw_logprobs", 5)}),
    "enforced, processed": ({**_SHAPED, "top_p": 0.9}, _PROCESSED),
}


class Prefill:
    """The worst case for memory has no token listed, a prompt as long as the
    vocabulary is wide, and a long `allowed_token_ids`."""

    def __init__(
        self,
        case: str,
        length: int,
        vocab_size: int,
        device: Any = "cpu",
        is_worst: bool = True,
        **more: Any,
    ) -> None:
        rng, (fields, given) = np.random.default_rng(0), CASES[case]
        self.params = params = SamplingParams(**fields | more)
        ids = rng.permuted(np.tile(np.arange(66), (length, 1)), axis=1)
        ids += rng.integers(vocab_size - 66, size=(length, 1))
        tokens = ids[:, 0].tolist()
        listed = ids[:, 1:] if is_worst else ids[:, : 0 if given.get("bare") else -1]
        params._given_tokens = own = GivenTokens(
            tokens, listed, in_prefill=True, **given
        )
        self._masks = {}
        if params.structured_outputs:
            own.min_tokens = length
            own.forced = np.where(np.arange(length) == 1, 3, -1)
            params._bad_words_token_ids = [[9], tokens[:2]]
            params.allowed_token_ids = list(range(1, vocab_size)) if is_worst else None
            bits = rng.integers(256, size=(length, vocab_size // 8 + 4), dtype=np.uint8)
            self._masks["a"] = AnswerMasks(bits, np.arange(length), 0, length)
        prefilled = length + (vocab_size if is_worst else 100)
        self._prompt = torch.arange(prefilled, dtype=torch.int32).to(device)
        self._hidden_states = torch.empty(length, 1, device=device)

    def measure(
        self,
        logits_of: Callable[[int], torch.Tensor],
        chunk_size: int = CHUNK_POSITIONS,
    ) -> Step:
        """`logits_of` makes that many rows."""
        measurer, rows = Measurer(chunk_size), self._hidden_states
        measurer.add_request(0, self.params)
        step = Step(["a"], *np.array([[0], [0], [1], [1]]), np.arange(2))
        measurer.measure_prefills(
            step,
            lambda hidden_states, _: logits_of(len(hidden_states)),
            rows,
            np.array([0, len(rows)]),
            lambda _: self._prompt,
            self._masks,
        )
        return step


def peak_bytes(work: Callable[[], object]) -> int:
    """Of torch's CPU allocator, so with what an operator takes for itself."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.nbytes())
    return max(accumulate(size for _, size in changes))
