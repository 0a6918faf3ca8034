# SPDX-License-Identifier: Apache-2.0
"""Joins drawing, measuring and forcing to upstream's sampler, for either runner."""

import copy
import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.drawer import Drawer
from vllm.v1.deterministic.executing.self_test import run_self_test
from vllm.v1.deterministic.measuring.forcer import Forcer
from vllm.v1.deterministic.measuring.head import compute_logits
from vllm.v1.deterministic.measuring.masks import GrammarOutputWithAnswers
from vllm.v1.deterministic.measuring.measurer import Measurer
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
        num_slots = kwargs["max_num_reqs"]
        self.drawer = Drawer(num_slots)
        self.measurer = Measurer(num_slots)
        self.forcer = Forcer()
        self._takes_part = np.zeros(num_slots, dtype=bool)
        self._needs_stock_draw = np.ones(num_slots, dtype=bool)
        self._step: Step | None = None
        self._reported_logits: torch.Tensor | None = None
        # Logits arrive in float32 if any processor has run.
        dtypes: set[Any] = {torch.float32, model.dtype}
        for dtype in dtypes:
            run_self_test(kwargs["vocab_size"], device, dtype)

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
        self.forcer.add_request(req_idx, params)
        self._takes_part[req_idx] = is_drawn or params._given_tokens is not None
        self._needs_stock_draw[req_idx] = not (is_drawn or is_measured)
        if is_drawn or is_measured:
            params = copy.copy(params)
            params.temperature, params.top_k, params.top_p = 1.0, 0, 1.0
            # A seed would also keep the row's neighbours off the fused sampler.
            params.min_p, params.seed = 0.0, None
        super().add_request(req_idx, params)

    def __call__(
        self, logits: torch.Tensor, input_batch: "InputBatch"
    ) -> "SamplerOutput":
        step = self._step = self._plan(input_batch)
        self._raw_logits = logits
        output = super().__call__(logits, input_batch)
        del self._raw_logits
        processed, self._reported_logits = self._reported_logits, None
        if step is not None and output.logprobs_tensors is not None:
            self.forcer.report_listed(
                step,
                logits if processed is None else processed,
                output.logprobs_tensors,
                normalise=self.logprobs_mode.endswith("logprobs"),
            )
        return output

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

    def _plan(self, batch: "InputBatch") -> Step | None:
        slots = batch.idx_mapping_np
        if not self._takes_part[slots].any():
            return None
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: len(slots)]
        positions = seq_lens - self.prompt_lens[slots].astype(np.int64)
        return Step(batch.req_ids, slots, positions, seq_lens >= batch.prefill_len_np)

    def _sample_random(
        self, processed_logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        step, logits = self._step, processed_logits
        if step is None:
            return super()._sample_random(logits, *args, **kwargs)

        # Ours go first, because the base class filters the logits in place.
        rows, tokens = self.drawer.draw(step, logits)
        self.measurer.measure_decodes(step, logits, self._raw_logits)
        if len(rows) == len(step.slots):
            sampled = tokens
        else:
            if self._needs_stock_draw[step.slots].any():
                sampled, logits = super()._sample_random(logits, *args, **kwargs)
            else:
                sampled = tokens.new_zeros(len(step.slots))
            if len(rows):
                sampled[rows] = tokens
        self.forcer.force(step, sampled)
        if (
            self.logprobs_mode in PROCESSED_LOGPROBS_MODES
            and self.get_logprobs_dims(step.slots) is not None
        ):
            logits = self._reported_logits = self.drawer.apply_rules(step, logits)
        return sampled, logits
