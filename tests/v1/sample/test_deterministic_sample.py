# SPDX-License-Identifier: Apache-2.0
"""Logits to token, on CUDA where there is one and on the CPU."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.draw_reference import reference_sample
from tests.support.logit_cases import (
    BASE_SEED,
    RULES,
    every_case,
    logit_rows,
    step_inputs,
)
from tests.v1.sample.native_build import needs_native
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    choose_contract,
    decimal_sample_from_logprobs,
    position_seed,
)
from vllm.v1.sample.exact_draw import core
from vllm.v1.sample.ops import deterministic, draw_kernels
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import TAIL_ID, UNUSED_ID, pack_draw_params

pytestmark = needs_native


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


def sample(*inputs):
    return tuple(result.cpu() for result in deterministic_sample(*inputs))


def entries(listing):
    return {token: value for token, value in listing.tolist() if token != UNUSED_ID}


def assert_same(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def assert_matches_reference(labels, inputs):
    tokens, listing = sample(*inputs)
    expected_tokens, expected = reference_sample(*(tensor.cpu() for tensor in inputs))
    for i, label in enumerate(labels):
        assert listing[i, :, 0].tolist() == expected[i, :, 0].tolist(), label
        assert (listing[i, :, 1] - expected[i, :, 1]).abs().max() <= 2, label
        assert tokens[i] == expected_tokens[i], label


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [
        (1, torch.float32),
        (65, torch.bfloat16),
        (3001, torch.float16),
        (3001, torch.float32),
        (20_000, torch.bfloat16),
        pytest.param(151_936, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_matches_the_reference(device, vocabulary, dtype):
    assert_matches_reference(*every_case(vocabulary, dtype, device))


@pytest.mark.parametrize("vocabulary", [262_145, 2**20])
def test_largest_vocabularies(device, vocabulary):
    rows = logit_rows(vocabulary)
    logits = torch.stack([rows["coarse ties"], rows["ascending"]])
    rules = [DrawRule("1.0", "0.9512345678"), DrawRule("0.7", None, 5000)]
    assert_matches_reference(rules, step_inputs(logits, rules, device=device))


def test_every_draw_replays_with_decimal(device):
    labels, inputs = every_case(3001, torch.bfloat16, device, seed=1)
    tokens, listing = sample(*inputs)
    num_tails = 0
    for i, (_, rule) in enumerate(labels):
        listed, token = entries(listing[i]), int(tokens[i])
        if rule.greedy:
            assert token == inputs[0][inputs[1][i]].argmax()
            continue
        rule = choose_contract(rule).replay_rule(rule)
        drawn = decimal_sample_from_logprobs(
            {TAIL if t == TAIL_ID else str(t): f"{v}e-6" for t, v in listed.items()},
            Sha256CounterRNG.from_seed_string(position_seed(BASE_SEED, i)),
            *(rule.temperature, rule.top_p, rule.top_k, rule.min_p),
        )
        assert drawn == (str(token) if token in listed else TAIL)
        num_tails += drawn == TAIL
    assert num_tails > 10


@pytest.mark.parametrize("dtype", draw_kernels.LOGIT_TYPES)
@pytest.mark.parametrize(("threads", "most_simd"), [(1, 0), (1, 1), (3, 2)])
def test_threads_and_instruction_sets_agree_to_the_bit(dtype, threads, most_simd):
    _, inputs = every_case(3001, dtype)
    result = draw_kernels.run_kernel(
        lambda step, _: core.sample(bytes(step), threads, most_simd), *inputs
    )
    assert_same(result, sample(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_logit_is_read_as_torch_reads_it(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 32)
    rules = [DrawRule("1.0", None, 64)] * len(values)
    assert_same(
        sample(*step_inputs(values, rules, device=device)),
        sample(*step_inputs(values.float(), rules, device=device)),
    )


def test_a_row_does_not_depend_on_its_neighbours(device):
    _, (logits, *per_row) = every_case(3001, torch.float32, device)
    together = sample(logits, *per_row)
    for i in range(len(together[0])):
        alone = sample(logits, *(tensor[i : i + 1] for tensor in per_row))
        assert_same(alone, (result[i : i + 1] for result in together))


@pytest.mark.parametrize("flaw", ["nan", "-nan", "inf", "all masked", "no such row"])
def test_a_row_that_cannot_be_drawn_is_empty_and_harms_no_other(device, flaw):
    good = logit_rows(3001)["zipf"]
    bad = good.clone()
    if flaw == "all masked":
        bad.fill_(-math.inf)
    elif flaw != "no such row":
        bad[-1] = float(flaw)
    rules = [rule for rule in RULES for _ in range(2)]
    rows = [2 if flaw == "no such row" else 1, 0] * len(RULES)

    tokens, listing = sample(
        *step_inputs(torch.stack([good, bad]), rules, rows, device)
    )
    assert not tokens[::2].any()
    assert (listing[::2, :, 0] == UNUSED_ID).all()
    clean = sample(*step_inputs(good[None], rules, [0] * len(rules), device))
    assert_same((tokens[1::2], listing[1::2]), (result[1::2] for result in clean))


def test_views_are_read_in_place_and_not_modified(device):
    storage = torch.randn(len(RULES), 2001, generator=torch.Generator().manual_seed(0))
    storage = storage.to(device, torch.bfloat16)
    before = storage.clone()
    _, *per_row = step_inputs(storage, RULES, device=device)
    for view in storage[:, 1:900], storage[:, ::2], storage[:1].expand_as(storage):
        assert_same(sample(view, *per_row), sample(view.contiguous(), *per_row))
    assert torch.equal(storage, before)


def test_ties_at_an_edge_keep_the_lowest_ids(device):
    rules = [DrawRule("1.0", None, 3)] + [DrawRule("1.0", None, 70)] * 3000
    inputs = step_inputs(torch.zeros(1, 5000), rules, [0] * len(rules), device)
    tokens, listing = sample(*inputs)
    assert list(entries(listing[0])) == [0, 1, 2]
    assert set(tokens.tolist()) == set(range(70))


def test_a_forced_token_floors_the_others(device):
    logits = torch.tensor([[0.0, 1e9, -math.inf, 5.0]])
    tokens, listing = sample(*step_inputs(logits, [DrawRule("0.01")], device=device))
    assert tokens.tolist() == [1]
    assert entries(listing[0]) == {1: 0, TAIL_ID: -9999 * 10**6}


def test_draws_inside_the_tail_have_the_right_frequencies(device):
    logits = torch.randn(700, generator=torch.Generator().manual_seed(0))
    temperature, top_k, count = 1.5, 300, 30_000
    rules = [DrawRule(repr(temperature), None, top_k)] * count
    tokens, listing = sample(*step_inputs(logits[None], rules, [0] * count, device))

    tail = logits.topk(top_k).indices[64:]
    assert set(entries(listing[0])) == {*logits.topk(64).indices.tolist(), TAIL_ID}
    counts = tokens.bincount(minlength=len(logits))
    assert counts[logits.topk(top_k).indices].sum() == count

    def chi_square_score(temperature):
        probs = (logits.topk(top_k).values / temperature).softmax(0)[64:]
        chi_square = ((counts[tail] - count * probs) ** 2 / (count * probs)).sum()
        return abs(chi_square - len(tail)) / math.sqrt(2 * len(tail))

    assert chi_square_score(temperature) < 4
    assert chi_square_score(1.0) > 8  # the test can tell a wrong temperature


def test_no_tensor_is_read_back_to_the_host(device, monkeypatch):
    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    _, inputs = every_case(300, torch.bfloat16, device)
    # These two read a tensor without passing the dispatcher.
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    with Recorder():
        deterministic_sample(*inputs)
    assert operations == [torch.ops.aten.new_empty.default] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_step_can_be_captured_in_a_cuda_graph():
    """Capture fails on any wait, and records only work on the current stream."""
    _, inputs = every_case(3001, torch.bfloat16, "cuda")
    expected = sample(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = deterministic_sample(*inputs)
    results[0].zero_()
    graph.replay()
    assert_same((result.cpu() for result in results), expected)


def test_no_rows(device):
    logits, *per_row = step_inputs(torch.zeros(1, 9), RULES[:1], device=device)
    tokens, listing = sample(logits, *(tensor[:0] for tensor in per_row))
    assert (tokens.shape, listing.shape) == ((0,), (0, 65, 2))


def test_an_unbuilt_checkout_says_so(monkeypatch):
    rows = [0] * len(RULES) + [-1, 1]
    inputs = step_inputs(logit_rows(300)["zipf"][None], RULES + RULES[:2], rows)
    assert torch.equal(sample(*inputs)[0], reference_sample(*inputs)[0])
    monkeypatch.setattr(deterministic, "NATIVE", False)
    with pytest.raises(RuntimeError, match="not built"):
        sample(*inputs)


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        (0, lambda logits: logits[0], "logits must be"),
        (0, lambda logits: logits.double(), "got torch.float64"),
        (0, lambda logits: logits[:, :1].expand(1, 2**20 + 1), "V from 1 to"),
        (1, lambda rows: rows.int(), "rows must be int64"),
        (2, lambda params: params[:, 1:], "params must be"),
        (3, lambda positions: positions.to("meta"), "positions must be .* on cpu"),
    ],
)
def test_bad_tensors_are_refused(argument, spoil, message):
    inputs = list(step_inputs(torch.zeros(1, 9), RULES[:1]))
    inputs[argument] = spoil(inputs[argument])
    with pytest.raises(ValueError, match=message):
        deterministic_sample(*inputs)


@pytest.mark.parametrize(
    ("rule", "seed", "message"),
    [
        (DrawRule("1.0"), "abc", "base_seed"),
        (DrawRule("0.001"), BASE_SEED, "temperature"),
        (DrawRule("1.0", top_p="0.0"), BASE_SEED, "top_p"),
        (DrawRule("1.0", top_p="1.0"), BASE_SEED, "must be None"),
        (DrawRule("0.70000000000000000001"), BASE_SEED, "repr"),
    ],
)
def test_bad_rules_are_refused(rule, seed, message):
    with pytest.raises(ValueError, match=message):
        pack_draw_params(rule, seed)
