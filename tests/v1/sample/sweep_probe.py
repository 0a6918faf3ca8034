# SPDX-License-Identifier: Apache-2.0
"""Measures with the Triton kernel and with its reference, and fails if they differ.

It is a program because Triton chooses its interpreter when it is imported.
"""

import math
from unittest.mock import patch

import torch

from tests.support.logit_cases import logit_rows
from vllm.v1.deterministic.measuring import sweep
from vllm.v1.deterministic.measuring.lists import measure_lists
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.measuring.sweep_kernel import BLOCK
from vllm.v1.sample.deterministic_utils import DrawRule

RULES = DrawRule("1.0"), DrawRule("0.01"), DrawRule("2.0", "0.49", None, "0.013")


def compare(function, *args):
    results = []
    for uses_kernel in True, False:
        with (
            patch.object(sweep, "uses_kernel", return_value=uses_kernel),
            patch.object(sweep, "launch_sweep", wraps=sweep.launch_sweep) as launch,
        ):
            results.append(function(*args))
        assert launch.call_count == uses_kernel
    assert results[0][-1, 0].isnan() and results[0][:-2, 0].isfinite().all()
    torch.testing.assert_close(
        *(each[:-2] for each in results), rtol=1e-6, atol=1e-5, equal_nan=True
    )
    assert results[0][-2, 0].isnan()


def main(vocabulary=BLOCK + 907):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = logit_rows(vocabulary)
    del rows["huge"]  # It is infinite in float16, as the next would be.
    rows["forced"].clamp_(max=6e4)
    rows["all masked"] = torch.full_like(rows["flat"], -math.inf)
    rows["one NaN"] = rows["flat"].index_fill(0, torch.tensor(BLOCK), math.nan)
    for dtype, rule in zip(
        (torch.float32, torch.bfloat16, torch.float16), RULES, strict=True
    ):
        # An output layer pads the vocabulary, so rows are not contiguous.
        logits = torch.stack(list(rows.values())).to(device, dtype)[:, :-3]
        ids = logits.topk(3).indices
        listed = ids.cpu().numpy()
        compare(measure_lists, logits, ids)
        compare(measure, logits, rule, listed[:, 0], listed)


if __name__ == "__main__":
    main()
