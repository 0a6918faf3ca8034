# SPDX-License-Identifier: Apache-2.0
"""The one mixin that gives the GPU sampler and the CPU sampler the contract."""

import copy
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.evidence import EvidenceTensors
from vllm.v1.deterministic.filters import FilterEdges
from vllm.v1.deterministic.params import Purpose, draw_rule_of
from vllm.v1.deterministic.scorer import GivenAnswer, LogitsFn
from vllm.v1.deterministic.self_test import run_self_test
from vllm.v1.sample.deterministic_utils import DrawRule, derive_chain_bound_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.sample.ops.deterministic import PARAMS_WIDTH, pack_draw_params

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.sample.sampler import Sampler as Base
else:
    Base = object

T = TypeVar("T")


def with_deterministic_sampling(sampler_cls: type[T]) -> type[T]:
    """Return the class itself, unless VLLM_DETERMINISTIC_SAMPLING is set."""
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        return sampler_cls
    bases = (DeterministicSamplerMixin, sampler_cls)
    return type(f"Deterministic{sampler_cls.__name__}", bases, {})


@dataclass(slots=True)
class _Step:
    req_ids: list[str]
    slots: np.ndarray
    positions: np.ndarray
    """[num_reqs] The index, in its answer, of the token that each row predicts."""
    drawn_rows: np.ndarray
    forced_rows: list[int]
    evidence: EvidenceTensors = field(default_factory=EvidenceTensors)
    processed_logits: torch.Tensor | None = None


class DeterministicSamplerMixin(Base):
    """Draws requests that have an `inference_id`, and follows given answers.

    The base class sees a drawn or measured request with no temperature and no
    filters, so its row reaches `_sample_random` processed but not yet scaled.

    There is no position counter to lose in preemption: a position is the sequence
    length minus the prompt length. Without speculative decoding the host knows
    both exactly, so nothing is read back from the device.
    """

    def __init__(self, vllm_config: VllmConfig, **kwargs: Any) -> None:
        super().__init__(vllm_config, **kwargs)
        num_slots, device = kwargs["max_num_reqs"], kwargs["device"]
        self._prompt_len = np.zeros(num_slots, dtype=np.int64)
        self._is_drawn = np.zeros(num_slots, dtype=bool)
        self._draw_params = np.zeros((num_slots, PARAMS_WIDTH), dtype=np.int64)
        self._rules: dict[int, DrawRule] = {}
        self._given: dict[int, GivenAnswer] = {}
        self._step: _Step | None = None
        masked = vllm_config.model_config.masked_token_ids
        self._masked_token_ids = torch.tensor(masked, device=device) if masked else None
        # Logits arrive in float32 if any processor has run.
        dtypes: set[Any] = {torch.float32, vllm_config.model_config.dtype}
        for dtype in dtypes:
            run_self_test(kwargs["vocab_size"], device, dtype)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        params = sampling_params
        self._given.pop(req_idx, None)
        self._is_drawn[req_idx] = params.inference_id is not None
        unscaled = params.inference_id is not None
        if params.inference_id is not None:
            rule = self._rules[req_idx] = draw_rule_of(params)
            seed = derive_chain_bound_seed(params.seed or 0, params.inference_id)
            self._draw_params[req_idx] = pack_draw_params(rule, seed)
        elif params._given_tokens is not None:
            self._given[req_idx] = GivenAnswer(params)
            unscaled = params._given_tokens.purpose is not Purpose.REPEAT
        if unscaled:
            params = copy.copy(params)
            params.temperature, params.top_k, params.top_p = 1.0, 0, 1.0
            # A seed would also keep the row's neighbours off the fused sampler.
            params.min_p, params.seed = 0.0, None
        # The GPU runner wraps its state in buffers; the CPU runner has plain tensors.
        lengths: Any = self.req_states.prompt_len
        self._prompt_len[req_idx] = getattr(lengths, "np", lengths)[req_idx]
        super().add_request(req_idx, params)

    def __call__(
        self, logits: torch.Tensor, input_batch: "InputBatch"
    ) -> "SamplerOutput":
        step = self._step = self._plan(input_batch)
        output = super().__call__(logits, input_batch)
        if step is not None and output.logprobs_tensors is not None:
            self._report_listed(step, logits, output)
        return output

    def take_evidence(
        self, logits_fn: LogitsFn, hidden_states: torch.Tensor, batch: "InputBatch"
    ) -> EvidenceTensors | None:
        """Return the evidence of the batch just sampled, prefills' included."""
        step, self._step = self._step, None
        if step is None:
            return None
        all_token_ids: Any = self.req_states.all_token_ids
        for row, slot in enumerate(step.slots.tolist() if self._given else ()):
            given = self._given.get(slot)
            if given is None or given.purpose is not Purpose.MEASURE_IN_PREFILL:
                continue
            first, end = batch.query_start_loc_np[row : row + 2].tolist()
            prompt_len = int(self._prompt_len[slot]) - len(given.tokens) + 1
            measured = given.measure_prefill(
                logits_fn,
                hidden_states[first:end],
                int(batch.num_computed_prefill_tokens_np[row]) + 1 - prompt_len,
                getattr(all_token_ids, "gpu", all_token_ids)[slot, :prompt_len],
                self._masked_token_ids,
            )
            if measured is not None:
                step.evidence.measurements[step.req_ids[row]] = measured
                del self._given[slot]
        return step.evidence

    def _plan(self, batch: "InputBatch") -> _Step | None:
        slots = batch.idx_mapping_np
        is_drawn = self._is_drawn[slots]
        given_rows = []
        if self._given:
            given_rows = [r for r, s in enumerate(slots.tolist()) if s in self._given]
        if not given_rows and not is_drawn.any():
            return None
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: len(slots)]
        positions = seq_lens - self._prompt_len[slots]
        # A row in the middle of a chunked prefill yields no token.
        yields = seq_lens >= batch.prefill_len_np
        forced_rows = [
            row
            for row in given_rows
            if yields[row]
            and self._given[slots[row]].purpose is not Purpose.MEASURE_IN_PREFILL
            and positions[row] < len(self._given[slots[row]].tokens)
        ]
        drawn_rows = np.flatnonzero(is_drawn & yields)
        return _Step(batch.req_ids, slots, positions, drawn_rows, forced_rows)

    def _sample_random(
        self, processed_logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        step, logits = self._step, processed_logits
        if step is None:
            return super()._sample_random(logits, *args, **kwargs)

        # Ours go first, because the base class filters the logits in place.
        rows, tokens = self._draw(step, logits)
        self._measure_forced(step, logits)
        if len(rows) == len(step.slots):
            sampled = tokens
        else:
            sampled, logits = super()._sample_random(logits, *args, **kwargs)
            sampled[rows] = tokens
        for row in step.forced_rows:
            token = self._given[step.slots[row]].tokens[step.positions[row]]
            sampled[row].fill_(int(token))
        if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:
            logits = step.processed_logits = self._finish_processing(step, logits)
        return sampled, logits

    def _draw(
        self, step: _Step, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        drawn, count = step.drawn_rows, len(step.drawn_rows)
        if not count:
            none = logits.new_empty(0, dtype=torch.int64)
            return none, none
        # One upload for all three arguments.
        packed = np.concatenate(
            (self._draw_params[step.slots[drawn]].ravel(), drawn, step.positions[drawn])
        )
        params, rows, positions = async_tensor_h2d(packed, logits.device).split(
            (count * PARAMS_WIDTH, count, count)
        )
        tokens, step.evidence.draws = topk_topp_sampler.deterministic_sample(
            logits, rows, params.view(count, -1), positions
        )
        step.evidence.draw_req_ids = [step.req_ids[row] for row in drawn.tolist()]
        return rows, tokens

    def _measure_forced(self, step: _Step, logits: torch.Tensor) -> None:
        for row in step.forced_rows:
            given = self._given[step.slots[row]]
            if given.purpose is Purpose.MEASURE_IN_DECODE:
                measured = given.measure(logits[row : row + 1], step.positions[row])
                step.evidence.measurements[step.req_ids[row]] = measured

    def _finish_processing(self, step: _Step, logits: torch.Tensor) -> torch.Tensor:
        """Apply what the base class was not told, for `processed_*` logprobs."""
        if self.get_logprobs_dims(step.slots) is None:
            return logits
        logits = logits.float()
        for row in step.drawn_rows.tolist():
            rule = self._rules[step.slots[row]]
            if not rule.greedy:
                values = logits[row : row + 1]
                edge = FilterEdges(values, rule).edge(float(rule.top_p or 1))
                values.masked_fill_(values < edge, -math.inf)
                values.div_(float(rule.temperature))
        return logits

    def _report_listed(
        self, step: _Step, logits: torch.Tensor, output: "SamplerOutput"
    ) -> None:
        assert output.logprobs_tensors is not None
        if step.processed_logits is not None:
            logits = step.processed_logits
        for row in step.forced_rows:
            given = self._given[step.slots[row]]
            if given.purpose is Purpose.REPEAT and given.params.logprobs:
                scores = logits[row].float()
                if self.logprobs_mode.endswith("logprobs"):
                    scores = scores.log_softmax(0)
                position = step.positions[row]
                given.report_listed(scores, position, output.logprobs_tensors, row)
