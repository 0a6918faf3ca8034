# SPDX-License-Identifier: Apache-2.0
"""Keeps a draft exactly when it is the token that the request's own draw gives."""

from typing import Any

import numpy as np
import torch

from vllm.config import SpeculativeConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.speculating.sampler import SpeculatingSampler
from vllm.v1.deterministic.step import Step
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


class DraftVerifier(RejectionSampler):
    """Requests with no seed keep upstream's rejection sampling, in the same batch."""

    sampler: SpeculatingSampler

    def __init__(
        self,
        sampler: SpeculatingSampler,
        spec_config: SpeculativeConfig,
        device: torch.device,
        speculator: Any,
    ) -> None:
        super().__init__(sampler, spec_config, device)
        speculator.own_drafts = sampler.own_drafts

    def __call__(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        draft_logits: DraftLogitsCache | None = None,
    ) -> SamplerOutput:
        self._step, self._num_verified = self.sampler.begin_step(input_batch), 0
        return super().__call__(logits, input_batch, draft_logits)

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sampler, slots, count = self.sampler, idx_mapping_np, len(idx_mapping_np)
        is_exact = sampler.is_seeded[slots] | ~sampler.needs_stock_draw[slots]
        expanded, rest = (
            expanded_idx_mapping,
            (expanded_local_pos, seq_lens_upper_bound_np),
        )
        if is_exact.all():
            processed = sampler.apply_sampling_params(
                logits, expanded, idx_mapping, slots, pos, draft_sampled, *rest
            )
            sampled = pos.new_empty(count, self.num_speculative_steps + 1)
            num_sampled = pos.new_empty(count, dtype=torch.int32)
        else:
            drafted = logits, draft_logits, draft_sampled, pos, cu_num_logits
            processed, sampled, num_sampled = super()._verify(
                *drafted, idx_mapping, slots, expanded, *rest
            )
        if self._step is None:
            return processed, sampled, num_sampled

        # Upstream cuts a large batch into runs of requests, and takes them in order.
        step = self._step.part(self._num_verified, count)
        self._num_verified += count
        if is_exact.any():
            tokens = self.draw(step, logits, processed, expanded, pos)
            self.keep(step, is_exact, tokens, draft_sampled, sampled, num_sampled)
        reported = sampler.logprob_modes.reported(
            step, logits, processed, sampler.drawer
        )
        return reported, sampled, num_sampled

    def draw(
        self,
        step: Step,
        raw: torch.Tensor,
        processed: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        pos: torch.Tensor,
    ) -> torch.Tensor:
        """[num_logits] What plain decoding would give at each row."""
        sampler, states = self.sampler, self.sampler.sampling_states
        if sampler.is_seeded[step.slots].any():
            tokens = gumbel_sample(
                processed,
                expanded_idx_mapping,
                states.temperature.gpu,
                states.seeds.gpu,
                pos,
                apply_temperature=False,
                is_drafting=False,
                use_fp64=sampler.use_fp64_gumbel,
            )
        else:
            tokens = torch.zeros_like(pos)
        rows, drawn = sampler.drawer.draw(step, processed, pos)
        tokens[rows] = drawn
        sampler.measurer.measure_decodes(step, processed, raw)
        sampler.measurer.force(step, tokens)
        return tokens

    def keep(
        self,
        step: Step,
        is_exact: np.ndarray,
        tokens: torch.Tensor,
        inputs: torch.Tensor,
        sampled: torch.Tensor,
        num_sampled: torch.Tensor,
    ) -> None:
        """Fill in `sampled` and `num_sampled`. A row's input is the draft of the row
        before it."""
        sampler, requests = self.sampler, np.flatnonzero(is_exact)
        slots = step.slots[requests]
        # The host slices a given answer by its position, so must know that.
        keeps_drafts = sampler.is_seeded[slots] | sampler.drawer.is_drawn[slots]
        num_drafts = (np.diff(step.starts)[requests] - 1) * keeps_drafts
        offsets = np.minimum(np.arange(sampled.shape[1]), num_drafts[:, None])
        table = np.column_stack((requests, step.starts[requests, None] + offsets))
        uploaded = async_tensor_h2d(table, tokens.device)
        index, rows = uploaded[:, 0], uploaded[:, 1:]

        block, is_draft = tokens[rows], rows[:, 1:] > rows[:, :-1]
        agrees = (block[:, :-1] == inputs[rows[:, 1:]]) & is_draft
        sampled[index] = block
        num_sampled[index] = agrees.cumprod(1).sum(1, dtype=num_sampled.dtype) + 1
