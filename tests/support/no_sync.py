# SPDX-License-Identifier: Apache-2.0
"""Shows, without a GPU, that code never makes the host wait for one.

Give the code tensors on DEVICE, and run it under `no_sync()`. They have shapes but no
values, so nothing that the host does can depend on one. Whatever would wait on CUDA
raises `Sync`: a read, a shape that depends on data, or a blocking copy either way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")

_aten = torch.ops.aten
_READS = {"tolist", "numpy", "__array__", "__repr__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_}

Work = list[tuple[str, list[tuple[int, ...]]]]


class Sync(AssertionError):
    pass


@contextmanager
def no_sync(in_graph: bool = False) -> Iterator[Work]:
    """Yields the device's work, as each operator and its tensors' shapes.

    A CUDA graph replays without the host, so `in_graph` also forbids the copies that
    do not wait.
    """
    with _Calls(), _Operators(in_graph) as operators:
        yield operators.work


class Unlaunched:
    """Stands in for a Triton kernel, which cannot run on DEVICE."""

    def __init__(self) -> None:
        self.grids: list[Any] = []

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> None:
            if not all(map(_is_on_device, _tensors(args, kwargs))):
                raise Sync("a kernel is given a tensor of the host")
            self.grids.append(grid)

        return launch


class _Calls(TorchFunctionMode):
    """What torch does before it dispatches, or does otherwise for this device."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if args and _is_on_device(args[0]):
            if name in _READS:
                raise Sync(f"{name} reads the device")
            if name in ("__getitem__", "__setitem__"):
                _check_subscript(*args)
        result = function(*args, **kwargs)
        is_upload = name in _CONSTRUCTORS and not (args and _is_on_device(args[-1]))
        if is_upload and _is_on_device(result):
            raise Sync(f"{name} copies to the device, and waits")
        return result


def _check_subscript(tensor: torch.Tensor, index: Any, value: Any = None) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, list | tuple | range | np.ndarray) for part in parts):
        raise Sync("an index is copied to the device, and waits")
    if not isinstance(value, int | float | np.number):
        return
    # torch fills a slice or a mask with a number. For anything else it uploads it.
    indices = [part.dtype for part in _tensors(parts)]
    if indices != [torch.bool] and (indices or tensor[index].dim() == 0):
        raise Sync("an assigned number is copied to the device, and waits")


class _Operators(TorchDispatchMode):
    def __init__(self, in_graph: bool) -> None:
        super().__init__()
        self.work: Work = []
        self._in_graph = in_graph

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors(args, kwargs)
        if operator is _aten._to_copy.default:
            target = torch.device(kwargs.get("device") or args[0].device)
            if target != args[0].device:
                self._check_copy(kwargs.get("non_blocking", False))
                return torch.zeros_like(args[0], dtype=kwargs["dtype"], device=target)
        elif operator is _aten.copy_.default:
            if args[0].device != args[1].device:
                self._check_copy(any(args[2:]) or kwargs.get("non_blocking", False))
                return args[0]
        elif any(map(_is_on_device, tensors)):
            _check_operator(operator, args, kwargs)
        result = operator(*args, **kwargs)
        if any(map(_is_on_device, _tensors(tensors, result))):
            self.work.append((str(operator), [tuple(t.shape) for t in tensors]))
        return result

    def _check_copy(self, non_blocking: bool) -> None:
        if self._in_graph:
            raise Sync("a graph copies between the host and the device")
        if not non_blocking:
            raise Sync("a copy between the host and the device waits")


def _check_operator(operator: Any, args: Any, kwargs: Any) -> None:
    if any(t.is_cpu and t.dim() for t in _tensors(args, kwargs)):
        raise Sync(f"{operator} is given a tensor of the host")
    if torch.Tag.data_dependent_output in operator.tags:
        raise Sync(f"{operator} reads the device")
    if operator.overloadpacket in _INDEXING:
        is_fill = len(args) > 2 and args[2].dim() == 0 and len(_tensors(args[1])) == 1
        is_dynamic = not is_fill and torch.bool in (t.dtype for t in _tensors(args[1]))
    else:
        is_dynamic = torch.Tag.dynamic_output_shape in operator.tags
    if is_dynamic and kwargs.get("output_size") is None:
        raise Sync(f"the shape of {operator} depends on data")


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == DEVICE
