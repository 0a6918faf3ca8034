# SPDX-License-Identifier: Apache-2.0
"""Joins drawing, measuring and forcing to upstream's sampler, for either runner."""

import copy
import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.drawer import Drawer
from vllm.v1.deterministic.executing.self_test import run_self_test
from vllm.v1.deterministic.logprob_modes import LogprobModes
from vllm.v1.deterministic.measuring.head import compute_logits
from vllm.v1.deterministic.measuring.masks import GrammarOutputWithAnswers
from vllm.v1.deterministic.measuring.measurer import Measurer
from vllm.v1.deterministic.measuring.memory import chunk_size
from vllm.v1.deterministic.measuring.sweep import compile_sweeps
from vllm.v1.deterministic.step import Step
from vllm.v1.deterministic.transport.records import RecordTensors

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    # The CPU sampler has the same methods.
    from vllm.v1.worker.gpu.sample.sampler import Sampler as Base
else:
    Base = object


class DeterministicSamplerMixin(ABC, Base):
    """The base class sees a drawn or measured request with no temperature and no
    filters, so its row reaches `_sample_random` processed but not yet scaled."""

    def __init__(self, vllm_config: VllmConfig, **kwargs: Any) -> None:
        super().__init__(vllm_config, **kwargs)
        model, device = vllm_config.model_config, kwargs["device"]
        num_slots, vocab_size = kwargs["max_num_reqs"], kwargs["vocab_size"]
        self.drawer = Drawer(num_slots)
        self.measurer = Measurer(chunk_size(num_slots, vocab_size, device))
        self.logprob_modes = LogprobModes(self.logprobs_mode, num_slots)
        self.needs_stock_draw = np.ones(num_slots, dtype=bool)
        self._takes_part = np.zeros(num_slots, dtype=bool)
        self._step: Step | None = None
        # Logits arrive in float32 if any processor has run.
        dtypes: set[Any] = {torch.float32, model.dtype}
        for dtype in dtypes:
            run_self_test(vocab_size, device, dtype)
            compile_sweeps(vocab_size, device, dtype)

    @property
    @abstractmethod
    def prompt_lens(self) -> np.ndarray:
        """[max_num_reqs] On the host."""

    @property
    @abstractmethod
    def all_token_ids(self) -> torch.Tensor:
        """[max_num_reqs, max_model_len] On the device."""

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        params = sampling_params
        is_drawn = self.drawer.add_request(req_idx, params)
        is_measured = self.measurer.add_request(req_idx, params)
        has_own_mode = self.logprob_modes.add_request(req_idx, params)
        self._takes_part[req_idx] = is_drawn or is_measured or has_own_mode
        self.needs_stock_draw[req_idx] = not (is_drawn or is_measured)
        if is_drawn or is_measured:
            params = copy.copy(params)
            params.temperature, params.top_k, params.top_p = 1.0, 0, 1.0
            # A seed would also keep the row's neighbours off the fused sampler.
            params.min_p, params.seed = 0.0, None
        super().add_request(req_idx, params)

    def __call__(
        self, logits: torch.Tensor, input_batch: "InputBatch"
    ) -> "SamplerOutput":
        self.measurer.reserve.hold(logits)
        self.begin_step(input_batch)
        self._raw_logits = logits
        output = super().__call__(logits, input_batch)
        del self._raw_logits
        return output

    def begin_step(self, batch: "InputBatch") -> Step | None:
        """None for a batch that upstream's sampler can serve alone."""
        slots = batch.idx_mapping_np
        if self._takes_part[slots].any():
            self._step = self._plan(batch)
            self.logprobs_mode = self.logprob_modes.for_batch(slots)
        else:
            self._step, self.logprobs_mode = None, self.logprob_modes.default
        return self._step

    def finish_step(
        self,
        runner: Any,
        hidden_states: torch.Tensor,
        batch: "InputBatch",
        grammars: "GrammarOutput | None",
    ) -> RecordTensors | None:
        """Measure the prefills of the batch just sampled, and return its records."""
        step, self._step = self._step, None
        if step is None:
            return None
        self.measurer.measure_prefills(
            step,
            functools.partial(compute_logits, runner, batch.req_ids),
            hidden_states,
            batch.query_start_loc_np,
            lambda slot: self.all_token_ids[slot, : self.prompt_lens[slot]],
            grammars.answer_masks
            if isinstance(grammars, GrammarOutputWithAnswers)
            else {},
        )
        return step.records

    def _plan(self, batch: "InputBatch") -> Step:
        slots = batch.idx_mapping_np
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: len(slots)]
        prompt_lens = self.prompt_lens[slots].astype(np.int64)
        return Step(
            batch.req_ids,
            slots,
            seq_lens - prompt_lens,
            seq_lens >= batch.prefill_len_np,
            prompt_lens,
            batch.cu_num_logits_np,
        )

    def _sample_random(
        self,
        processed_logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        step, logits = self._step, processed_logits
        args = expanded_idx_mapping, idx_mapping_np, pos, *args
        if step is None:
            return super()._sample_random(logits, *args, **kwargs)

        # Ours go first, because the base class filters the logits in place.
        raw = self._raw_logits
        rows, tokens = self.drawer.draw(step, logits, pos)
        self.measurer.measure_decodes(step, logits, raw)
        if len(rows) == len(step.slots):
            sampled = tokens
        else:
            if self.needs_stock_draw[step.slots].any():
                sampled, logits = super()._sample_random(logits, *args, **kwargs)
            else:
                sampled = tokens.new_zeros(len(step.slots))
            if len(rows):
                sampled[rows] = tokens
        self.measurer.force(step, sampled)
        return sampled, self.logprob_modes.reported(step, raw, logits, self.drawer)
