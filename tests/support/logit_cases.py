# SPDX-License-Identifier: Apache-2.0
"""Rows of logits and rules that reach every branch of the sampling kernels."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch

from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.ops.draw_layout import pack_draw_params

BASE_SEED = hashlib.sha256(b"logit cases").hexdigest()

# No top_p here is a simple fraction, which a flat row would hit exactly.
RULES = [
    DrawRule("0"),
    DrawRule("0.7", "0.9", 20),
    DrawRule("0.01", None, 64),
    DrawRule("2.0", "0.30000000000000004", 64, "0.05"),
    DrawRule("1.0", "5e-324", 1, "5e-324"),
    DrawRule("1.0"),
    DrawRule("0.01"),
    DrawRule("2.0"),
    DrawRule("0.6", "0.9512345678"),
    DrawRule("1.2345678901234567", "0.9987654321"),
    DrawRule("1.0", None, 65),
    DrawRule("1.5", "0.8123456789", 1000),
    DrawRule("1.0", None, 10**30, "0.0013"),
    DrawRule("2.0", "0.4987654321", 2500, "0.013"),
    DrawRule("1.0", None, None, "1.0"),
]

TYPICAL_RULES = {
    "no filter": DrawRule("1.0"),
    "top_k 20": DrawRule("0.7", top_k=20),
    "top_p 0.95": DrawRule("1.0", top_p="0.95"),
}


def typical_logits(batch: int, vocabulary: int) -> torch.Tensor:
    """Zipf rows for timing, from flat (top_p 0.95 keeps thousands) to peaked."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack(
        [torch.randperm(vocabulary, generator=generator) for _ in range(batch)]
    )
    return 20 - torch.linspace(1.3, 3, batch)[:, None] * (ranks + 1.0).log()


def logit_rows(vocabulary: int, seed: int = 0) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def noise(scale: float) -> torch.Tensor:
        return torch.randn(vocabulary, generator=generator) * scale

    def keep(row: torch.Tensor, count: int) -> torch.Tensor:
        masked = torch.randperm(vocabulary, generator=generator)[count:]
        return row.index_fill(0, masked, -math.inf)

    ranks = torch.randperm(vocabulary, generator=generator) + 1.0
    return {
        "zipf": 20 - 1.3 * ranks.log() + noise(0.1),
        "peaked": noise(6),
        "flat": noise(0.5),
        "coarse ties": noise(1).round(),
        "signed zeros": noise(0.01).round(),
        "ascending": torch.linspace(-9, 3, vocabulary),
        "descending": torch.linspace(-3, -9, vocabulary),
        "forced": noise(2).index_fill(0, torch.tensor(vocabulary // 2), 1e9),
        "huge": noise(1).clamp(-1, 1) * 3e38,
        **{f"{n} allowed": keep(noise(1), n) for n in (1, 3, 64, 65, 66, 300)},
    }


def step_inputs(
    logits: torch.Tensor,
    rules: Sequence[DrawRule],
    rows: Sequence[int] | None = None,
    device: torch.device | str = "cpu",
) -> tuple[torch.Tensor, ...]:
    """The arguments of `deterministic_sample`, with one rule for each drawn row."""
    packed = {rule: pack_draw_params(rule, BASE_SEED) for rule in set(rules)}
    every = range(len(rules))
    return (
        logits.to(device),
        torch.tensor(every if rows is None else rows, device=device),
        torch.tensor(np.stack([packed[rule] for rule in rules]), device=device),
        torch.tensor(every, device=device),
    )


def every_case(
    vocabulary: int,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> tuple[list[tuple[str, DrawRule]], tuple[torch.Tensor, ...]]:
    """Each row under each rule: a label for each, and the step's inputs."""
    rows = logit_rows(vocabulary, seed)
    limits = torch.finfo(dtype)
    logits = torch.stack(list(rows.values()))
    logits = logits.where(logits.isinf(), logits.clamp(limits.min, limits.max))
    labels = [(name, rule) for name in rows for rule in RULES]
    indices = [index for index in range(len(rows)) for _ in RULES]
    inputs = step_inputs(logits.to(dtype), RULES * len(rows), indices, device=device)
    return labels, inputs
