# SPDX-License-Identifier: Apache-2.0
"""Checks a GPU's exact draw against the CPU's, and times it.

Nothing here needs upstream vLLM: in a bare checkout, the step builds the draw itself.
"""

import ctypes
import importlib
import json
import subprocess
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.benchmark import Timer

from benchmarks.tables import print_table
from tools.gpu_check.host import ROOT, VOCABULARY, Host, devices
from tools.gpu_check.outcomes import Outcome

Draw = Callable[..., tuple[torch.Tensor, torch.Tensor]]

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


def steps_agree(draw: Draw, device: torch.device, vocabulary: int) -> bool:
    from tests.support.logit_cases import every_case
    from vllm.v1.sample.ops.deterministic import deterministic_sample
    from vllm.v1.sample.ops.draw_kernels import LOGIT_TYPES

    failures = 0
    for dtype in LOGIT_TYPES:
        labels, inputs = every_case(vocabulary, dtype)
        expected_tokens, expected = deterministic_sample(*inputs)
        tokens, listing = draw(*(tensor.to(device) for tensor in inputs))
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
    timer = Timer("run()", globals={"run": run})  # It waits for the current card.
    return 1000 * timer.blocked_autorange(min_run_time=0.1).median


def print_times(device: torch.device, vocabulary: int) -> None:
    from tests.support.logit_cases import TYPICAL_RULES, step_inputs, typical_logits
    from vllm.v1.sample.ops.deterministic import deterministic_sample

    rows = []
    for batch in 1, 64, 256:
        logits = typical_logits(batch, vocabulary)
        for dtype in torch.bfloat16, torch.float32:
            row = [str(batch), str(dtype).removeprefix("torch.")]
            for rule in TYPICAL_RULES.values():
                inputs = step_inputs(logits.to(dtype), [rule] * batch, device=device)
                row.append(f"{median_ms(partial(deterministic_sample, *inputs)):.3f}")
            rows.append(row)
    print_table(["The draw in ms, at batch", "Logits", *TYPICAL_RULES], rows)


def emulate() -> tuple[ctypes.CDLL, Draw]:
    from tests.v1.sample.native_build import compile_emulated
    from vllm.v1.sample.ops.draw_kernels import (
        NativeStep,
        load_cuda_library,
        run_kernel,
    )

    with TemporaryDirectory() as folder:
        library = load_cuda_library(compile_emulated(Path(folder)))

    def launch(step: NativeStep, device: torch.device) -> None:
        library.exact_draw_sample(ctypes.byref(step), 0, None)

    return library, partial(run_kernel, launch)


def check(host: Host) -> Outcome:
    # An installation's own library is the one that will serve, so it is not rebuilt.
    if (package := find_spec("vllm")) is None or package.origin is None:
        build("native" if host.cards else "sm_90")
    from vllm.v1.sample.ops.deterministic import deterministic_sample
    from vllm.v1.sample.ops.draw_kernels import cuda_library

    library, draw = (cuda_library(), deterministic_sample) if host.cards else emulate()
    if library is None:
        return Outcome(["the installed vLLM has no CUDA library for the draw"])
    count, vocabulary = (20_000, 300) if host.is_rehearsal else (1_000_000, VOCABULARY)
    outcome = Outcome()
    for name, device in devices(host, "the emulated kernel"):
        corpus = corpus_agrees(library, device, count)
        if steps_agree(draw, device, vocabulary) and corpus:
            outcome.notes.append(f"{name} draws {count:,} positions as the CPU does")
        else:
            outcome.problems.append(f"{name} does not draw as the CPU does")
        print_times(device, vocabulary)
    return outcome
