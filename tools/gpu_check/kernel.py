# SPDX-License-Identifier: Apache-2.0
"""Builds the exact draw, checks a GPU against the CPU, and times the GPU's step.

Nothing here needs upstream vLLM.
"""

import ctypes
import importlib
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[2]
VOCABULARY = 151_936

# This project's modules look for the libraries when they are imported, so they are
# imported inside the functions below, after the build.


def build(architecture: str = "native") -> None:
    """What CMakeLists.txt does, for this machine's GPU alone and without CMake."""
    flags = ["-std=c++17", "-O3", "-shared"]
    cpu = ["c++", *flags, "-fPIC", f"-I{sysconfig.get_path('include')}", "-ldl"]
    cpu += ["csrc/python_module.cpp", "csrc/cpu_draw.cpp", "-fno-trapping-math"]
    cuda = ["nvcc", *flags, "-Xcompiler=-fPIC", f"-arch={architecture}"]
    cuda += ["csrc/cuda_draw.cu"]
    for command, name in (cpu, "_exact_draw.abi3.so"), (cuda, "libexact_draw_cuda.so"):
        if shutil.which(command[0]) is None:
            sys.exit(f"{command[0]} is not on PATH")
        subprocess.run([*command, "-o", f"vllm/{name}"], cwd=ROOT, check=True)
    importlib.invalidate_caches()


def draw_packed_on(
    library: ctypes.CDLL,
    device: torch.device,
    positions: bytearray,
    entries: bytearray,
    base_seed: bytes,
    first_position: int,
) -> tuple[bytes, bytes]:
    """The CPU module's `draw_packed`, through the CUDA library."""
    from vllm.v1.sample.exact_draw import core

    inputs = [
        torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
        for data in (positions, entries, base_seed)
    ]
    drawn, weights = (
        torch.zeros(count, dtype=torch.int32, device=device)
        for count in (
            len(positions) // core.POSITION_SIZE,
            len(entries) // core.ENTRY_SIZE,
        )
    )
    # The fields of `Batch` in csrc/exact_draw.h.
    batch = (ctypes.c_int64 * 7)(
        *(tensor.data_ptr() for tensor in inputs),
        len(base_seed),
        first_position,
        drawn.data_ptr(),
        weights.data_ptr(),
    )
    if error := library.exact_draw_packed(batch, len(drawn), device.index or 0, None):
        raise RuntimeError(error.decode())
    return drawn.cpu().numpy().tobytes(), weights.cpu().numpy().tobytes()


def corpus_agrees(library: ctypes.CDLL, device: torch.device, count: int) -> bool:
    from tools.conformance import corpus
    from vllm.v1.sample.exact_draw import core

    differing = 0

    def draw_on_both(*arguments: Any) -> tuple[bytes, bytes]:
        nonlocal differing
        results = draw_packed_on(library, device, *arguments)
        differing += results != core.draw_packed(*arguments)
        return results

    digest = corpus.digest(corpus.native_outcomes(count, draw_on_both))
    pinned = json.loads((ROOT / "tests/v1/validation/corpus_digests.json").read_text())
    print(f"{count} positions: {differing} batches differ from the CPU; {digest}")
    return not differing and digest == pinned[str(count)]


def steps_agree(device: torch.device) -> bool:
    from tests.support.logit_cases import every_case
    from vllm.v1.sample.ops.deterministic import deterministic_sample
    from vllm.v1.sample.ops.draw_kernels import LOGIT_TYPES

    failures = 0
    for dtype in LOGIT_TYPES:
        labels, inputs = every_case(VOCABULARY, dtype)
        expected_tokens, expected = deterministic_sample(*inputs)
        tokens, listing = deterministic_sample(*(t.to(device) for t in inputs))
        differs = (listing.cpu() != expected).flatten(1).any(1)
        differs |= tokens.cpu() != expected_tokens
        print(
            f"{len(labels)} rows of {dtype}: {int(differs.sum())} differ from the CPU"
        )
        for index in differs.nonzero().flatten().tolist():
            print("   ", labels[index])
            failures += 1
    return not failures


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def time_steps(device: torch.device) -> tuple[list[str], list[list[str]]]:
    """A table's header and rows."""
    from tests.support.logit_cases import TYPICAL_RULES, step_inputs, typical_logits
    from vllm.v1.sample.ops.deterministic import deterministic_sample

    rows = []
    for batch in 1, 64, 256:
        logits = typical_logits(batch, VOCABULARY)
        for dtype in torch.bfloat16, torch.float32:
            row = [str(batch), str(dtype).removeprefix("torch.")]
            for rule in TYPICAL_RULES.values():
                inputs = step_inputs(logits.to(dtype), [rule] * batch, device=device)
                row.append(f"{median_ms(partial(deterministic_sample, *inputs)):.3f}")
            rows.append(row)
    return ["Batch", "Logits", *TYPICAL_RULES], rows


def agrees_with_the_cpu(device: torch.device) -> bool:
    build()
    from vllm.v1.sample.ops.draw_kernels import cuda_library

    if (library := cuda_library()) is None:
        sys.exit("`import vllm` finds an installation that has no CUDA library")
    agrees = all([corpus_agrees(library, device, 1_000_000), steps_agree(device)])
    print(f"This GPU {'draws' if agrees else 'does NOT draw'} as the CPU does.")
    return agrees
