# SPDX-License-Identifier: Apache-2.0
"""The GPU runner's samplers, with upstream's, on a device that has no values. Only the
kernels are left out. The same steps run with values in the engine's tests."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from tests.support.logit_cases import typical_logits
from tests.support.no_sync import DEVICE, Sync, Unlaunched, no_sync
from tests.v1.sample.native_build import needs_native
from vllm import triton_utils
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic import sampler as mixin
from vllm.v1.deterministic.executing.drawer import FILTERED_AT_ONCE, Drawer
from vllm.v1.deterministic.filters import as_drawn
from vllm.v1.deterministic.gpu_sampler import DeterministicGPUSampler
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.deterministic.speculating import drafts
from vllm.v1.deterministic.speculating.sampler import SpeculatingSampler
from vllm.v1.deterministic.speculating.verifier import DraftVerifier
from vllm.v1.deterministic.step import Step
from vllm.v1.sample.ops import draw_kernels
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

pytestmark = needs_native

VOCABULARY, SLOTS, DRAFTS, PROMPT = 151_936, 8, 3, [5, 6, 7]
_PROCESSED = {"logprobs": 5, "logprobs_mode": "processed_logprobs"}
DRAWN = [
    {"inference_id": "a", **fields}
    for fields in (
        {"temperature": 0, "logprobs": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, **_PROCESSED},
        {"top_p": 0.9, "min_p": 0.01, **_PROCESSED},
        {"repetition_penalty": 1.2, "logit_bias": {3: 1.0}},
    )
]
BATCHES = {
    "drawn": DRAWN,
    "with a seeded one": [*DRAWN, {"seed": 1}],
    "with stock ones": [{}, *DRAWN, {"seed": 1, **_PROCESSED}],
}


@pytest.fixture
def draws(monkeypatch):
    """Lists how many rows each launch of the draw has."""
    launched = []
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.v1.worker.gpu."):
            for kernel in [key for key in vars(module) if key.endswith("_kernel")]:
                monkeypatch.setattr(module, kernel, Unlaunched())
    power = "next_power_of_2"
    monkeypatch.setattr(triton_utils.triton, power, getattr(triton, power), False)
    monkeypatch.setattr(current_platform, "device_type", DEVICE.type)
    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    monkeypatch.setattr(mixin, "run_self_test", lambda *_: None)
    monkeypatch.setattr(
        draw_kernels, "launcher", lambda _: lambda s, _: launched.append(s.num_rows)
    )
    return launched


def new_sampler(kind):
    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=torch.bfloat16),
        speculative_config=None,
        reasoning_config=None,
    )
    states = RequestState(SLOTS, 64, 64, DRAFTS, VOCABULARY, DEVICE)
    sizes = {"max_num_reqs": SLOTS, "vocab_size": VOCABULARY}
    return kind(vllm_config=config, device=DEVICE, req_states=states, **sizes)


def admit(sampler, requests):
    states = sampler.req_states
    for index in range(len(requests)):
        states.add_request(str(index), len(PROMPT), PROMPT, 0, 9)
    states.apply_staged_writes()
    with no_sync():
        for index, fields in enumerate(requests):
            slot = states.req_id_to_index[str(index)]
            sampler.add_request(slot, SamplingParams(**fields))
        sampler.apply_staged_writes()


def step_of(sampler, rows_each):
    """The logits and batch of a decode of all requests."""
    req_ids, slots = zip(*sampler.req_states.req_id_to_index.items(), strict=True)
    count, rows = len(slots), len(slots) * rows_each
    batch = replace(
        InputBatch.make_dummy(count, rows, InputBuffers(SLOTS, 64, DEVICE)),
        req_ids=list(req_ids),
        idx_mapping_np=np.array(slots),
        cu_num_logits_np=np.arange(count + 1) * rows_each,
        seq_lens_cpu_upper_bound=torch.full((count,), len(PROMPT) + rows_each),
        logits_indices=on_device(rows),
        expanded_idx_mapping=on_device(rows),
        expanded_local_pos=on_device(rows),
    )
    return on_device(rows, VOCABULARY, dtype=torch.bfloat16), batch


def on_device(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def finish(sampler, batch):
    return sampler.finish_step(None, None, batch, None).to_cpu_nonblocking()


@pytest.mark.parametrize("requests", BATCHES.values(), ids=BATCHES)
def test_a_step_does_not_wait(draws, requests):
    sampler = new_sampler(DeterministicGPUSampler)
    admit(sampler, requests)
    logits, batch = step_of(sampler, 1)
    with no_sync():
        output, records = sampler(logits, batch), finish(sampler, batch)
    assert output.sampled_token_ids.shape == (len(requests), 1)
    assert draws == [len(records.draws)] == [len(DRAWN)]


@pytest.mark.parametrize("requests", BATCHES.values(), ids=BATCHES)
def test_verifying_drafts_does_not_wait(draws, requests):
    sampler = new_sampler(SpeculatingSampler)
    speculation = SimpleNamespace(
        num_speculative_tokens=DRAFTS,
        enable_adaptive_verification=False,
        rejection_sample_method="standard",
        fly_entropy_threshold=0.0,
        fly_entropy_top_k=1,
    )
    verifier = DraftVerifier(sampler, speculation, DEVICE, SimpleNamespace())
    admit(sampler, requests)
    logits, batch = step_of(sampler, DRAFTS + 1)
    with no_sync():
        output, records = verifier(logits, batch), finish(sampler, batch)
    assert output.sampled_token_ids.shape == (len(requests), DRAFTS + 1)
    assert draws == [len(records.draws)] == [len(DRAWN) * (DRAFTS + 1)]


def draft_in_a_graph(sampler):
    logits = on_device(SLOTS, VOCABULARY, dtype=torch.bfloat16)
    proposed, slots, seeds, pos = (on_device(SLOTS) for _ in range(4))
    temperature = on_device(SLOTS, dtype=torch.float32)
    with no_sync(in_graph=True) as work:
        sampler.own_drafts(proposed, logits, slots, temperature, seeds, pos)
    return work


def test_a_graph_captured_with_no_requests_drafts_for_any(draws):
    sampler = new_sampler(SpeculatingSampler)
    table, captured = sampler.own_drafts._table, draft_in_a_graph(sampler)
    admit(sampler, BATCHES["with stock ones"])
    assert draft_in_a_graph(sampler) == captured
    assert sampler.own_drafts._table is table and draws == [SLOTS, SLOTS]


def test_with_no_kernel_only_the_target_waits(draws, monkeypatch):
    monkeypatch.setattr(draw_kernels, "launcher", lambda _: None)
    sampler = new_sampler(SpeculatingSampler)
    admit(sampler, DRAWN)
    assert draft_in_a_graph(sampler)
    step = step_of(sampler, 1)
    with pytest.warns(UserWarning, match="not built"), pytest.raises(Sync), no_sync():
        sampler(*step)


def drawer_of(count, **fields):
    drawer, params = Drawer(count), SamplingParams(inference_id="a", **fields)
    for slot in range(count):
        drawer.add_request(slot, params)
    rows, ones = np.arange(count + 1), np.ones(count, dtype=np.int64)
    step = Step([""] * count, rows[:-1], ones, ones > 0, ones, rows)
    return drawer, step, draw_rule_of(params)


def test_padding_keeps_its_draft_and_a_request_gets_the_targets_token(monkeypatch):
    """Slot -1 must not pass for the last one."""
    monkeypatch.setattr(drafts, "gumbel_sample", lambda _, slots, *a, **k: slots + 500)
    drawer, step, _ = drawer_of(4)
    logits, pos = typical_logits(5, 300), torch.arange(5)
    _, expected = drawer.draw(step, logits, pos)
    drawer.is_drawn[:2] = False
    own = drafts.OwnDrafts(4, logits.device, False)
    own.update(step.slots, drawer, step.slots == 1, step.prompt_lens)
    slots, proposed = torch.tensor([0, 1, 2, 3, -1]), torch.full((5,), 999)
    drafted = own(proposed, logits, slots, None, None, pos)
    assert drafted.tolist() == [999, 501, *expected[2:].tolist(), 999]


def test_a_large_batch_is_filtered_in_parts():
    count = 2 * FILTERED_AT_ONCE + 1
    drawer, step, rule = drawer_of(count, temperature=0.8, top_p=0.9)
    logits = on_device(count, VOCABULARY, dtype=torch.float32)
    with no_sync() as work:
        drawer.apply_rules(step, logits, step.yields)
    whole = {name for name, shapes in work if logits.shape in shapes}
    assert whole == {"aten.index.Tensor", "aten.index_put_.default"}

    logits = typical_logits(count, 300)
    expected = as_drawn(logits, rule)
    drawer.apply_rules(step, logits, step.yields)
    assert torch.equal(logits, expected)
