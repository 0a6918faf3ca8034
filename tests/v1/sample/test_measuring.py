# SPDX-License-Identifier: Apache-2.0
"""The parts of measuring that need no engine."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.logit_cases import RULES, logit_rows, typical_logits
from tests.support.measured import CASES, Prefill
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.deterministic.measuring import measure as measure_module
from vllm.v1.deterministic.measuring.lists import measure_lists
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.measuring.measurer import Measurer
from vllm.v1.deterministic.measuring.share import ValidationShare
from vllm.v1.deterministic.measuring.thinking import forced_ids
from vllm.v1.deterministic.params import GivenTokens, draw_rule_of
from vllm.v1.deterministic.ranking import top
from vllm.v1.deterministic.step import Step
from vllm.v1.request import Request
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.measurements import Measurements
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

VOCABULARY = 5003
TOP_P_RULES = [
    DrawRule("0.01", "0.9512345678"),
    DrawRule("1.0", "5e-324"),
    DrawRule("1.0", "0.9012345678", None, "0.0013"),
    DrawRule("1.0", "0.9012345678", 300),
]


@pytest.mark.parametrize("count", [1, 64, 300, 2 * VOCABULARY])
def test_top_equals_topk(count):
    rows = torch.stack(list(logit_rows(VOCABULARY).values()))
    values, ids = top(rows, count)
    assert torch.equal(values, rows.topk(min(count, VOCABULARY)).values)
    assert torch.equal(values, rows.gather(1, ids))
    assert all(len(set(row)) == len(row) for row in ids.tolist())


def by_sorting(logits, rule, listed):
    """(survivors, edge, tail) of one row, in float64."""
    temperature, logprobs = float(rule.temperature), logits.double().log_softmax(0)

    def set_logprob(values):
        return temperature * float((values / temperature).logsumexp(0))

    ranked = logprobs.sort(descending=True).values
    edge = ranked[0] + temperature * np.log(float(rule.min_p or 0))
    if (rule.top_k or math.inf) < len(ranked):
        ranked, edge = ranked[: rule.top_k], max(edge, ranked[rule.top_k - 1])
    ranked = ranked[ranked >= edge]
    if rule.top_p:
        shares = (ranked / temperature).softmax(0).cumsum(0)
        edge = ranked[shares >= float(rule.top_p)][0]
    unlisted = logprobs.index_fill(0, listed, -math.inf)
    return set_logprob(ranked), float(edge), set_logprob(unlisted[unlisted >= edge])


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [*RULES, *TOP_P_RULES], ids=str)
@pytest.mark.parametrize("as_a_cpu", [True, False])
def test_the_filters_cut_where_a_sort_does(rule, dtype, as_a_cpu, monkeypatch):
    monkeypatch.setattr(measure_module, "sorts_candidates", lambda _: as_a_cpu)
    rows = logit_rows(VOCABULARY)
    del rows["huge"], rows["signed zeros"]  # Thousands tie for the best there.
    logits = torch.stack(list(rows.values())).to(dtype)
    listed = logits.topk(3).indices
    packed = measure(logits, rule, listed[:, 0].numpy(), listed.numpy())
    found = Measurements.unpack(packed.numpy())
    for row, name in enumerate(rows):
        ours = found.survivors[row], found.edge[row], found.tail[row]
        expected = by_sorting(logits[row], rule.for_scoring(), listed[row])
        if name == "coarse ties" and (rule.for_scoring().top_k or math.inf) <= 64:
            ours, expected = ours[:2], expected[:2]  # Such a list has no tail.
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-4, err_msg=name)


@pytest.mark.parametrize("top_p", ["0.01", "0.8123456789", "0.9912345678"])
def test_a_cpu_and_a_gpu_place_a_token_in_the_tail_alike(top_p, monkeypatch):
    rows = logit_rows(VOCABULARY)
    rows["all masked"] = torch.full_like(rows["flat"], -math.inf)
    rows["one NaN"] = rows["flat"].index_fill(0, torch.tensor(7), math.nan)
    logits = torch.stack(list(rows.values()))
    ids = logits.topk(4).indices.numpy()
    arguments = logits, DrawRule("1.5", top_p), ids[:, 3], ids[:, :3]
    by_cpu = measure(*arguments)
    monkeypatch.setattr(measure_module, "sorts_candidates", lambda _: False)
    by_gpu = measure(*arguments)
    assert np.isfinite(Measurements.unpack(by_cpu.numpy()).tail_low).any()
    assert by_cpu[-2:, 0].isnan().all()
    torch.testing.assert_close(by_cpu[:-2], by_gpu[:-2], equal_nan=True)


def prefill(answers, logits):
    """Measure answers in one step, and count the calls to the output layer."""
    measurer, calls = Measurer(64), []
    for slot, params in enumerate(answers):
        measurer.add_request(slot, params)
    slots = np.arange(len(answers))
    ids, rows = list(map(str, slots)), np.arange(len(answers) + 1)
    step = Step(ids, slots, 0 * slots, slots >= 0, 0 * slots + 1, rows)
    starts = np.cumsum([0, *(len(params._given_tokens.tokens) for params in answers)])

    def logits_fn(rows, slots):
        calls.append(len(rows))
        return rows

    measurer.measure_prefills(step, logits_fn, logits, starts, lambda _: logits, {})
    return [step.records.measurements[name] for name in step.req_ids], calls


def test_answers_that_share_a_rule_share_their_launches():
    rng, answers = np.random.default_rng(0), []
    for index in range(12):
        params = SamplingParams(top_p=0.9 if index % 2 else 1)
        listed = rng.integers(500, size=(20, 1 + index))
        tokens = rng.integers(500, size=20).tolist()
        params._given_tokens = GivenTokens(tokens, listed, in_prefill=True)
        answers.append(params)
    logits = torch.tensor(rng.normal(0, 2, (240, 500)), dtype=torch.float32)

    together, calls = prefill(answers, logits)
    assert calls == [64, 56, 64, 56]
    for params, rows, packed in zip(answers, logits.split(20), together, strict=True):
        given = params._given_tokens
        alone = measure(
            rows, draw_rule_of(params), np.array(given.tokens), given.listed
        )
        torch.testing.assert_close(packed, alone, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_a_chunk_of_bfloat16_is_measured_as_each_row_in_float32(case):
    """With slabs, a prompt that is penalised in pieces, and rows that are padded."""
    logits = typical_logits(20, 515).bfloat16()
    padded = logits.clone()[:, :512]
    whole = Prefill(case, 20, 512).measure(lambda _: padded)
    rows = iter(logits[:, :512].float().split(1))
    each = Prefill(case, 20, 512).measure(lambda _: next(rows), chunk_size=1)
    ours, theirs = (step.records.measurements["a"] for step in (whole, each))
    assert ours[:, 0].isfinite().any()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_measuring_leaves_the_logits_as_they_were():
    logits = typical_logits(3, 500)
    listed, before = logits.topk(4).indices, logits.clone()
    measure(logits, RULES[1], listed[:, 0].numpy(), listed.numpy())
    measure_lists(logits, listed)
    assert torch.equal(logits, before)


def test_a_grammar_without_its_masks_measures_nothing():
    params = SamplingParams(structured_outputs=SimpleNamespace())
    listed = np.array([[1]])
    params._given_tokens = GivenTokens([1], listed, in_prefill=True)
    (packed,), _ = prefill([params], torch.zeros(1, 500))
    assert np.isnan(Measurements.unpack(packed.numpy()).token).all()


@pytest.mark.parametrize("seed", range(40))
def test_a_thinking_budget_forces_what_upstream_does(seed):
    rng = random.Random(seed)

    def tokens(least, most):
        return rng.choices(range(3), k=rng.randint(least, most))

    config = SimpleNamespace(
        reasoning_start_token_ids=tokens(1, 2),
        natural_reasoning_end_token_ids=tokens(2, 3),
        reasoning_end_token_ids=tokens(1, 4),
    )
    prompt, answer, budget = tokens(1, 6), tokens(1, 60), rng.randint(0, 3)
    states = SimpleNamespace(
        max_num_reqs=1, device="cpu", all_token_ids=torch.tensor([prompt + answer])
    )
    upstream = CPUThinkingBudgetState(states, config)
    upstream.add_request(0, SamplingParams(thinking_token_budget=budget))
    zero, expected = torch.zeros(1, dtype=torch.int64), []
    context = SimpleNamespace(
        idx_mapping_np=zero.numpy(),
        expanded_idx_mapping=zero,
        expanded_local_pos=zero,
        input_ids=zero,
    )
    for position in range(len(answer)):
        states.total_len, logits = [len(prompt) + position], torch.zeros(1, 3)
        upstream.apply(logits, context)
        expected.append(int(logits.argmax()) if logits.any() else -1)
    assert forced_ids(prompt, answer, budget, config).tolist() == expected


@pytest.mark.parametrize("alignment", [1, 64, 256])
def test_a_share_lets_an_aligned_prefill_finish(alignment):
    params = SamplingParams()
    params._given_tokens = GivenTokens([1], np.array([[1]]), in_prefill=True)
    prefill = Request("validation", [1] * (2 * alignment + 1), params, None)
    scheduler = SimpleNamespace(
        requests={"other": Request("other", [1], SamplingParams(), None)},
        scheduler_config=SimpleNamespace(enable_chunked_prefill=True),
        max_num_scheduled_tokens=512,
        need_mamba_block_aligned_split=False,
        prefill_chunk_alignment=alignment,
        num_prefill_lookahead=0,
    )
    share, done = ValidationShare(scheduler), 0
    for scheduler.current_step in 1, 2:
        size = share.take(prefill, prefill.num_tokens - done)
        done += Scheduler._clip_prefill_chunk_end(scheduler, prefill, done, size)
    assert done == prefill.num_tokens
