# SPDX-License-Identifier: Apache-2.0
"""Calls into the libraries that CMakeLists.txt builds from csrc/."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from vllm.v1.sample.exact_draw import core
from vllm.v1.sample.ops.draw_layout import LISTING_WIDTH

LOGIT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_VOCABULARY = 2**20


class NativeStep(ctypes.Structure):
    """Mirrors `Step` in csrc/sample_logits.h."""

    _fields_ = [
        ("logits", ctypes.c_void_p),
        ("logit_type", ctypes.c_int64),
        ("num_logit_rows", ctypes.c_int64),
        ("vocabulary", ctypes.c_int64),
        ("row_stride", ctypes.c_int64),
        ("num_rows", ctypes.c_int64),
        ("rows", ctypes.c_void_p),
        ("params", ctypes.c_void_p),
        ("positions", ctypes.c_void_p),
        ("tokens", ctypes.c_void_p),
        ("listing", ctypes.c_void_p),
    ]


Launch = Callable[[NativeStep, torch.device], None]


def load_cuda_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    pointer, device = ctypes.c_void_p, ctypes.c_int
    library.exact_draw_sample.argtypes = [pointer, device, pointer]
    library.exact_draw_packed.argtypes = [pointer, ctypes.c_int64, device, pointer]
    library.exact_draw_sample.restype = ctypes.c_char_p
    library.exact_draw_packed.restype = ctypes.c_char_p
    return library


@cache
def cuda_library() -> ctypes.CDLL | None:
    if core is None or torch.version.hip:
        return None
    path = Path(core.__file__).with_name("libexact_draw_cuda.so")
    return load_cuda_library(path) if path.exists() else None


def launch_on_cpu(step: NativeStep, device: torch.device) -> None:
    core.sample(bytes(step), torch.get_num_threads())


def launch_on_cuda(step: NativeStep, device: torch.device) -> None:
    library = cuda_library()
    assert library is not None
    # The library selects the device; this puts the caller's back afterwards.
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        error = library.exact_draw_sample(ctypes.byref(step), device.index, stream)
    if error:
        raise RuntimeError(f"the exact draw could not be launched: {error.decode()}")


def launcher(device: torch.device) -> Launch | None:
    """None where no kernel is built for the device."""
    if device.type == "cpu" and core is not None:
        return launch_on_cpu
    if device.type == "cuda" and cuda_library() is not None:
        return launch_on_cuda
    return None


def run_kernel(
    launch: Launch,
    logits: torch.Tensor,
    rows: torch.Tensor,
    params: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    # A copy made here may be freed while the kernel is queued. That is safe: torch
    # reuses its memory only for later work on the same stream.
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    tokens = rows.new_empty(len(rows))
    listing = rows.new_empty(len(rows), LISTING_WIDTH, 2)
    arrays = rows.contiguous(), params.contiguous(), positions.contiguous()
    step = NativeStep(
        logits.data_ptr(),
        LOGIT_TYPES.index(logits.dtype),
        *logits.shape,
        logits.stride(0),
        len(rows),
        *(array.data_ptr() for array in (*arrays, tokens, listing)),
    )
    launch(step, logits.device)
    return tokens, listing
