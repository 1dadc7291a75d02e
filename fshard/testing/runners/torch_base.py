"""The training loop that torch's data-parallel wrappers share."""

import abc
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fshard.core import Mesh, World
from fshard.sharding import Tree
from fshard.testing.batches import Observation, StepData, moved, scalar
from fshard.testing.comm_log import ROOT, CommLog
from fshard.testing.models import Loss, blocks_of, evaluating
from fshard.testing.options import Options
from fshard.testing.sync import from_each_rank

Named = dict[str, Any]

_grids: weakref.WeakKeyDictionary[World, Any] = weakref.WeakKeyDictionary()


class TorchRunner(abc.ABC):
    """A peer that wraps a module. A subclass says how, and how to read its full tensors."""

    def __init__(self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> None:
        self.loss, self.mesh, self.options = loss, mesh, options
        blocks = blocks_of(model, options)
        if options.compile:
            torch.compiler.reset()  # Earlier peers would count towards its limit of recompiles.
        for block in blocks.values() if options.remat or options.compile else ():
            forward: Any = block.forward
            if options.remat:
                forward = functools.partial(checkpoint, forward, use_reentrant=False)
            if options.compile:
                forward = torch.compile(forward, fullgraph=True, options={"fallback_random": True})
            vars(block)["forward"] = forward
        self.tap = CommLog(mesh, {ROOT: model} | blocks)
        self.model = self.wrap(model, list(blocks.values()))
        self._optimizer = options.torch_optimizer(self.model.parameters())

    @staticmethod
    @abc.abstractmethod
    def obstacle(mesh: Mesh, options: Options) -> str | None:
        """Why this peer cannot run these options here."""

    @abc.abstractmethod
    def wrap(self, model: nn.Module, blocks: list[nn.Module]) -> Any: ...

    @abc.abstractmethod
    def without_sync(self) -> contextlib.AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def gradients(self) -> Named:
        """A copy of each trained parameter's full gradient, or `None`."""

    @abc.abstractmethod
    def state(self) -> tuple[Named, Named]:
        """Copies of the full parameters, and of the buffers."""

    def value(self, batch: Tree) -> Tensor:
        return self.loss(self.model, batch)

    def clip(self, max_norm: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def reduce_dtype(self, model: nn.Module) -> torch.dtype | None:
        if self.options.narrow_reduce or self.options.dtype is None:
            return self.options.dtype
        return next(x.dtype for x in model.parameters() if x.requires_grad)

    def copies(self, named: Any) -> Named:
        found: Named = moved(dict(named), self.mesh.device)
        return found

    def evaluate(self, feed: StepData) -> Observation:
        with self.tap.listening(), feed.seeded(self.mesh.rank), evaluating(self.model):
            value = float(self.value(feed.batch(self.mesh.rank)))
        return {"evaluation loss": self._mean(value)}

    def step(self, feed: StepData) -> Observation:
        batch, inputs = feed.tracked(feed.batch(self.mesh.rank))
        with self.tap.listening():
            with feed.seeded(self.mesh.rank):
                value = self._backward(feed.pieces(batch), self._shares(feed))
            with self.tap.aside():
                grads = self.gradients()
            norm = {} if self.options.clip is None else scalar(self.clip(self.options.clip))
            self._optimizer.step()
            self._optimizer.zero_grad()
            with self.tap.aside():
                params, buffers = self.state()
        return {
            "loss": self._mean(value),
            "input gradient": {path: x.grad for path, x in inputs.items()},
            "gradient": grads,
            "gradient norm": norm,
            "parameter": params,
            "buffer": buffers,
        }

    def _shares(self, feed: StepData) -> list[float]:
        """What each microbatch's loss is multiplied by. Only `weight` looks across ranks."""
        weights = feed.weights()
        total = sum(weights[self.mesh.rank])
        if self.options.weight is not None:
            total = sum(map(sum, weights)) / self.mesh.size
        return [weight / (total or 1) for weight in weights[self.mesh.rank]]

    def _backward(self, pieces: list[Tree], shares: list[float]) -> float:
        total = 0.0
        for number, (piece, share) in enumerate(zip(pieces, shares, strict=True), 1):
            syncs = self.options.reduce == "each" or number == len(pieces)
            with contextlib.nullcontext() if syncs else self.without_sync():
                value = self.value(piece).double() * share
                value.backward()
            total += value.item()
        return total

    def _mean(self, value: float) -> dict[str, Tensor | None]:
        return scalar(sum(from_each_rank(self.mesh, "the loss", value)) / self.mesh.size)


def device_mesh(mesh: Mesh) -> Any:
    """torch's form of `mesh`. It is kept, since each new one opens connections."""
    from torch.distributed.device_mesh import init_device_mesh

    if mesh.size == 1 or mesh.world not in _grids:
        names, sizes = zip(*(a for a in mesh.axes if a[0] == "shard" or a[1] > 1), strict=True)
        _grids[mesh.world] = init_device_mesh(mesh.device.type, sizes, mesh_dim_names=names)
    return _grids[mesh.world]


@contextlib.contextmanager
def default_group(mesh: Mesh) -> Iterator[None]:
    """torch's wrappers need a process group, even in a world of one."""
    if dist.is_initialized():
        yield
        return
    store = dist.HashStore()  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if mesh.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
