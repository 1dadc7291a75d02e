"""Measures live tensors, by following every storage that an operator creates."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fshard.distributed import transport


class Meter:
    def __init__(self):
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def add(self, x):
        storage = x.untyped_storage()
        if storage not in self._known:
            self._known.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, amount):
        self.now += amount
        self.peak = max(self.peak, self.now)


class Allocations(TorchDispatchMode):
    """Counts, in `meter`, the storages created within for tensors that `wanted` accepts."""

    def __init__(self, wanted=lambda x: True):
        super().__init__()
        self.meter, self._wanted = Meter(), wanted

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        for x in filter(torch.is_tensor, tree_leaves(result)):
            if self._wanted(x) and not any(x.untyped_storage() is s for s in given):
                self.meter.add(x)
        return result


@contextlib.contextmanager
def moves():
    """The collectives that start within, each with the bytes of its full tensors."""
    seen, start = [], transport.start

    def noting(move, xs):
        seen.append((move, sum(move.sizes(xs))))
        return start(move, xs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "start", noting)
        yield seen
