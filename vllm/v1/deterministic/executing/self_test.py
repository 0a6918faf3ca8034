# SPDX-License-Identifier: Apache-2.0
"""Stops an engine whose draw differs from the contract, before it costs its owner."""

import numpy as np
import torch

from vllm.v1.deterministic.transport.collector import format_position
from vllm.v1.deterministic.transport.records import RecordTensors
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    choose_contract,
    decimal_sample_from_logprobs,
    derive_chain_bound_seed,
    iter_u64,
    logprobs_to_weights,
    position_seed,
)
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import pack_draw_params

_RULES = (
    DrawRule("0.7", top_k=20),
    DrawRule("0.01", top_k=64, top_p="0.9", min_p="0.001"),
    DrawRule("1.0"),
    DrawRule("2.0", top_p="0.95"),
)
_DRAWS_PER_RULE = 8


def run_self_test(vocab_size: int, device: torch.device, dtype: torch.dtype) -> None:
    """Check the specification on known answers, then the device against it.
    This also loads the device's kernel, so no request waits for it."""
    base_seed = derive_chain_bound_seed(7, "chain-abc")
    hard_case = {"1": "-0.4760878384113312", "2": "-1.0012296438217163"}
    if (
        not base_seed.startswith("910b688d")
        or iter_u64("reference_seed_v1", 1) != [4286832458236889005]
        or logprobs_to_weights(hard_case, "1.0") != {"1": 41179, "2": 24357}
    ):
        raise _failure("Python's hashlib or decimal gives a wrong known answer")

    rules = _RULES * _DRAWS_PER_RULE
    logits = np.random.default_rng(0).normal(0, 4, (len(rules), vocab_size))
    params = np.stack([pack_draw_params(rule, base_seed) for rule in rules])
    rows = torch.arange(len(rules), device=device)
    tokens, draws = deterministic_sample(
        torch.tensor(logits, dtype=dtype, device=device),
        rows,
        torch.tensor(params, device=device),
        rows,
    )
    records = RecordTensors(draws=draws.cpu()).to_numpy()
    for row, (rule, token) in enumerate(zip(rules, tokens.tolist(), strict=True)):
        entries = records.draws[row, : records.num_entries[row]]
        logprobs = format_position(token, entries)["logprobs"]
        rng = Sha256CounterRNG.from_seed_string(position_seed(base_seed, row))
        rule = choose_contract(rule).replay_rule(rule)
        expected = logprobs and decimal_sample_from_logprobs(
            logprobs, rng, **vars(rule)
        )
        if expected != (str(token) if str(token) in logprobs else TAIL):
            raise _failure(f"the {device.type} draw gives {token}, not {expected}")


def _failure(cause: str) -> RuntimeError:
    return RuntimeError(
        f"The sampling contract's self-test failed: {cause}. "
        "Validators would call this server's answers fraud."
    )
