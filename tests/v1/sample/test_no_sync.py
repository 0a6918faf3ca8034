# SPDX-License-Identifier: Apache-2.0
"""The check for waits fails on each way to wait, and on nothing else."""

import numpy as np
import pytest
import torch

from tests.support.no_sync import DEVICE, Sync, Unlaunched, no_sync

WAITS = {
    "item": lambda x, ids: x.sum().item(),
    "branch": lambda x, ids: 1 if (x > 0).any() else 0,
    "tolist": lambda x, ids: x.tolist(),
    "numpy": lambda x, ids: np.asarray(x),
    "cpu": lambda x, ids: x.cpu(),
    "equal": lambda x, ids: torch.equal(x, x),
    "slice by a value": lambda x, ids: x[: ids[0]],
    "index by one value": lambda x, ids: x[ids[0]],
    "nonzero": lambda x, ids: x.nonzero(),
    "unique": lambda x, ids: ids.unique(),
    "bincount": lambda x, ids: ids.bincount(),
    "repeat_interleave": lambda x, ids: ids.repeat_interleave(ids),
    "select by a mask": lambda x, ids: x[x > 0],
    "assign by a mask": lambda x, ids: x.__setitem__(x[:, 0] > 0, x[0]),
    "tensor": lambda x, ids: torch.tensor([1], device=x.device),
    "new_tensor": lambda x, ids: x.new_tensor([1]),
    "to": lambda x, ids: torch.ones(2).to(x.device),
    "copy_": lambda x, ids: x.copy_(torch.ones(4, 8)),
    "index by a list": lambda x, ids: x[[0, 2]],
    "index by an array": lambda x, ids: x[:, np.arange(2)],
    "index by the host": lambda x, ids: x[torch.arange(2)],
    "assign one number": lambda x, ids: ids.__setitem__(0, 5),
    "assign a number by ids": lambda x, ids: x.__setitem__(ids, 0.0),
    "kernel": lambda x, ids: Unlaunched()[(1,)](x, torch.ones(2)),
}
COPIES = {
    "up": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "down": lambda x: x.to("cpu", non_blocking=True),
    "into": lambda x: x.copy_(torch.ones(4, 8), non_blocking=True),
}


def inputs():
    return torch.empty(4, 8, device=DEVICE), torch.arange(2, device=DEVICE)


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_fails(name):
    with pytest.raises(Sync), no_sync():
        WAITS[name](*inputs())


@pytest.mark.parametrize("name", COPIES)
def test_only_a_graph_forbids_a_copy_that_does_not_wait(name):
    with no_sync():
        COPIES[name](inputs()[0])
    with pytest.raises(Sync, match="graph"), no_sync(in_graph=True):
        COPIES[name](inputs()[0])


def test_queued_work_passes_and_is_listed():
    (x, ids), kernel = inputs(), Unlaunched()
    with no_sync(in_graph=True) as work:
        x[ids] = x[ids].where(x[:2] > 0, 1.0)
        x[x > 0] = x[0] = 0.0
        ids[0].fill_(torch.arange(3).sum().item())
        ids.repeat_interleave(ids, output_size=3)
        kernel[(4,)](x, ids, 8)
    assert ("aten.index.Tensor", [(4, 8), (2,)]) in work
    assert kernel.grids == [(4,)]
