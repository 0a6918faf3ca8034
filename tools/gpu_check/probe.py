# SPDX-License-Identifier: Apache-2.0
"""Asks a server's workers how they really run. vLLM turns a feature off, with only a
line in its log, where it cannot have it."""

from typing import Any

import torch

COMPILED = "torch.compile"
GRAPHS = "CUDA graphs"
ASYNC = "async scheduling"
DRAFT_GRAPHS = "drafts in CUDA graphs"
SPLIT = "tensor parallelism"
FP8_CACHE = "an FP8 KV cache"
ONLY_ON_CARDS = GRAPHS, DRAFT_GRAPHS


class Probe:
    """A worker extension."""

    model_runner: Any
    vllm_config: Any

    def features_in_use(self) -> list[str]:
        runner, config = self.model_runner, self.vllm_config
        speculator = getattr(runner, "speculator", None)
        features = {
            COMPILED: any(map(_is_compiled, runner.get_model().modules())),
            GRAPHS: _has_graphs(runner, "cudagraph_manager"),
            ASYNC: config.scheduler_config.async_scheduling,
            DRAFT_GRAPHS: _has_graphs(speculator, "prefill_cudagraph_manager")
            or _has_graphs(speculator, "decode_cudagraph_manager"),
            SPLIT: config.parallel_config.tensor_parallel_size > 1,
            FP8_CACHE: config.cache_config.cache_dtype.startswith("fp8"),
        }
        return [name for name, is_used in features.items() if is_used]

    def free_and_total_memory(self) -> list[int]:
        return list(torch.cuda.mem_get_info())


def _is_compiled(module: torch.nn.Module) -> bool:
    return any(getattr(module, name, None) for name in ("compiled", "aot_compiled_fn"))


def _has_graphs(owner: object, manager: str) -> bool:
    return bool(getattr(getattr(owner, manager, None), "graphs", None))
