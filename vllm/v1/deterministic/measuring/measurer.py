# SPDX-License-Identifier: Apache-2.0
"""Measures given answers as they pass through the engine, in prefill or decode."""

import math
from collections.abc import Callable

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.measuring.shaping import shape_logits
from vllm.v1.deterministic.params import Purpose, draw_rule_of
from vllm.v1.deterministic.step import Step

# At most this many rows of the vocabulary's width exist at once.
CHUNK_POSITIONS = 64

LogitsFn = Callable[[torch.Tensor], torch.Tensor]


class GivenAnswer:
    def __init__(self, params: SamplingParams) -> None:
        given = params._given_tokens
        assert given is not None
        self.params = params
        self.purpose = given.purpose
        self.tokens = np.array(given.tokens)
        self._listed = given.listed
        self._min_tokens = given.min_tokens
        self._rule = draw_rule_of(params)
        self._measured: list[torch.Tensor] = []

    def measure(self, logits: torch.Tensor, start: int) -> torch.Tensor:
        """Measure processed logits, one row per position from `start` on."""
        rows = slice(start, start + len(logits))
        return measure(logits, self._rule, self.tokens[rows], self._listed[rows])

    def measure_prefill(
        self,
        logits_fn: LogitsFn,
        hidden_states: torch.Tensor,
        start: int,
        prompt: torch.Tensor,
        masked_token_ids: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Take one step's rows, the first of which predicts position `start`.
        It is negative inside the prompt. The last step returns every position."""
        end = start + len(hidden_states)
        for low in range(max(start, 0), end, CHUNK_POSITIONS):
            chunk = hidden_states[low - start :][:CHUNK_POSITIONS]
            logits = logits_fn(chunk).float().contiguous()
            if masked_token_ids is not None:
                logits.index_fill_(1, masked_token_ids, -math.inf)
            shape_logits(
                logits, low, self.params, prompt, self.tokens, self._min_tokens
            )
            self._measured.append(self.measure(logits, low))
        if end < len(self.tokens):
            return None
        measured, self._measured = self._measured, []
        return torch.cat(measured)


class Measurer:
    def __init__(
        self, masked_token_ids: list[int] | None, device: torch.device
    ) -> None:
        self._answers: dict[int, GivenAnswer] = {}
        self._masked_token_ids = (
            torch.tensor(masked_token_ids, device=device) if masked_token_ids else None
        )

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Return whether the request is measured here."""
        self._answers.pop(slot, None)
        given = params._given_tokens
        if given is None or given.purpose is Purpose.REPEAT:
            return False
        self._answers[slot] = GivenAnswer(params)
        return True

    def has_any(self, slots: np.ndarray) -> bool:
        answers = self._answers
        return bool(answers) and not answers.keys().isdisjoint(slots.tolist())

    def measure_decodes(self, step: Step, logits: torch.Tensor) -> None:
        """Measure the forced rows of the sampler's processed logits."""
        for row, slot in step.rows_in(self._answers):
            answer, position = self._answers[slot], step.positions[row]
            if (
                answer.purpose is Purpose.MEASURE_IN_DECODE
                and step.yields[row]
                and position < len(answer.tokens)
            ):
                measured = answer.measure(logits[row : row + 1], position)
                step.records.measurements[step.req_ids[row]] = measured

    def measure_prefills(
        self,
        step: Step,
        logits_fn: LogitsFn,
        hidden_states: torch.Tensor,
        query_start: np.ndarray,
        prompt_of: Callable[[int], torch.Tensor],
    ) -> None:
        """`query_start` is where each request's rows begin in `hidden_states`, and
        `prompt_of` gives a slot's prompt, on the device."""
        for row, slot in step.rows_in(self._answers):
            answer = self._answers[slot]
            if answer.purpose is not Purpose.MEASURE_IN_PREFILL:
                continue
            first, end = query_start[row : row + 2].tolist()
            # The engine's prompt ends with all of the answer but its last token.
            prompt = prompt_of(slot)
            measured = answer.measure_prefill(
                logits_fn,
                hidden_states[first:end],
                int(step.positions[row]) + len(answer.tokens) - (end - first),
                prompt[: len(prompt) - len(answer.tokens) + 1],
                self._masked_token_ids,
            )
            if measured is not None:
                step.records.measurements[step.req_ids[row]] = measured
                del self._answers[slot]
