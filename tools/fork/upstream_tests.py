# SPDX-License-Identifier: Apache-2.0
"""Runs upstream's tests of sampling on the work tree: those that need no model."""

import importlib.util
import os
import sys
import types
from unittest import mock

import pytest

from .project import WORK_TREE

# Each skips what the device cannot run.
FILES = (
    "kernels/test_cpu_fused_sampling.py",
    "test_sampling_params.py",
    "v1/engine/test_input_processor_trace_replay.py",
    "v1/engine/test_logprobs_processor.py",
    "v1/engine/test_parallel_sampling.py",
    "v1/sample/test_dry.py",
    "v1/sample/test_thinking_token_budget_params.py",
    "v1/sample/test_topk_topp_sampler.py",
    "v1/sample/test_trace_replay_params.py",
    "v1/worker/cpu/test_cpu_gumbel_sample.py",
    "v1/worker/cpu/test_cpu_logit_bias.py",
    "v1/worker/cpu/test_cpu_logits_processors.py",
    "v1/worker/cpu/test_cpu_logprob.py",
    "v1/worker/cpu/test_cpu_sampler.py",
    "v1/worker/cpu/test_cpu_structured_outputs.py",
    "v1/worker/test_gpu_gumbel_sample.py",
    "v1/worker/test_gpu_sampler_flags.py",
)
LEFT_OUT_ON_CPU = (
    # Up to 500,000 draws over 200,000 tokens: many minutes each.
    "test_full_vocab_distribution_fidelity",
    "test_sampling_matches_target_distribution",
    "test_single_nonzero_token_is_always_sampled",
    "test_vocab_size_not_multiple_of_block",
    "test_zero_count_tokens_are_never_sampled",
    # Sorts batches of up to 262,143 tokens a row: minutes in all.
    "(TestCpuExactTopkTopp and test_shapes)",
    # Uses Triton without asking whether there is one.
    "test_v2_batch_sharded_sampling_matches_unsharded",
)


class LiteBuild:
    """Runs the standalone runner's tests on x86, where only our build has it."""

    def pytest_configure(self) -> None:
        # They import vllm._C to load operators that this build has in _C_AVX2.
        mock.patch("vllm.platforms.cpu._is_lite_build", return_value=True).start()
        importlib.import_module("vllm._custom_ops")
        sys.modules["vllm._C"] = types.ModuleType("vllm._C")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.add_marker("skip_global_cleanup")  # A full GC per test, to free a GPU.
        for node in item.listchain():
            node.own_markers = [
                mark
                for mark in node.own_markers
                if "requires a non-x86 CPU" not in mark.kwargs.get("reason", "")
            ]


def main() -> int:
    os.chdir(WORK_TREE)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    args = [*(f"tests/{name}" for name in FILES), *sys.argv[1:]]
    if importlib.util.find_spec("vllm._C_AVX2") is None:
        return pytest.main(args)
    selection = f"not ({' or '.join(LEFT_OUT_ON_CPU)})"
    return pytest.main(["-k", selection, *args], plugins=[LiteBuild()])


if __name__ == "__main__":
    sys.exit(main())
