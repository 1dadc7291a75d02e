"""The training loop that torch's data-parallel wrappers share."""

import abc
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fshard.core.mesh import Mesh, World
from fshard.distributed.agreement.consistency import agree
from fshard.sharding.pytree import Tree
from fshard.testing.batches import Observation, StepData, moved, scalar
from fshard.testing.comm_log import CommLog
from fshard.testing.models import Loss, Watch, evaluating
from fshard.testing.optimizer_spec import OptimizerSpec
from fshard.testing.options import Options
from fshard.testing.report import Redundancy
from fshard.testing.sync import from_each_rank
from fshard.utils.errors import FshardError, leaf

Named = dict[str, Any]

_grids: weakref.WeakKeyDictionary[World, Any] = weakref.WeakKeyDictionary()


class SetupError(FshardError):
    """A function of the user's returned what `compare` cannot use. Neither side is to blame."""


class TorchRunner(abc.ABC):
    """A peer that has wrapped a module. A subclass says how to read its full tensors."""

    spec: OptimizerSpec | None = None
    """The optimizer that the other sides are to follow, if it is not that of the options."""

    def __init__(
        self,
        model: Any,
        optimizer: torch.optim.Optimizer,
        tap: CommLog,
        loss: Loss,
        mesh: Mesh,
        options: Options,
    ) -> None:
        self.model, self.optimizer, self.tap = model, optimizer, tap
        self.loss, self.mesh, self.options = loss, mesh, options
        self.notes: list[str] = []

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

    def redundant(self, step: int) -> Iterator[Redundancy]:
        return self.tap.redundant(step, reshard=self.options.reshard)

    def comparable(self, other: Observation) -> Observation:
        """What another side saw in a step, in the form in which this one's can be seen."""
        return other

    def watched_step(self, feed: StepData, watch: Watch) -> None:
        with watch(self.plain_model()):
            self.step(feed)

    def plain_model(self) -> Any:
        """The module whose submodules have the user's names, but for torch's wrappers."""
        return self.model

    def full(self, named: Named) -> Named:
        """Copies, with each DTensor gathered."""
        fingerprints = [(leaf(name), f"held as {type(x).__name__}") for name, x in named.items()]
        agree(self.mesh, fingerprints, "The peer's ranks have parted ways.")
        with torch.no_grad():
            return self.copies((name, full_tensor(x)) for name, x in named.items())

    def copies(self, named: Any) -> Named:
        found: Named = moved(dict(named), self.mesh.device)
        return found

    def evaluate(self, feed: StepData) -> Observation:
        with self.tap.listening(), feed.seeded(self.mesh.rank), evaluating(self.model):
            value = float(self.value(feed.batch(self.mesh.rank)))
        return {"evaluation loss": self.mean(value)}

    def step(self, feed: StepData) -> Observation:
        batch, inputs = feed.tracked(feed.batch(self.mesh.rank))
        with self.tap.listening():
            with feed.seeded(self.mesh.rank):
                value = self._backward(feed.pieces(batch), feed.shares())
            with self.tap.aside():
                grads = self.gradients()
            norm = {} if self.options.clip is None else scalar(self.clip(self.options.clip))
            self.optimizer.step()
            self.optimizer.zero_grad()
            with self.tap.aside():
                params, buffers = self.state()
        return {
            "loss": self.mean(value),
            "input gradient": {path: x.grad for path, x in inputs.items()},
            "gradient": grads,
            "gradient norm": norm,
            "parameter": params,
            "buffer": buffers,
        }

    def _backward(self, pieces: list[Tree], shares: list[float]) -> float:
        total = 0.0
        for number, (piece, share) in enumerate(zip(pieces, shares, strict=True), 1):
            syncs = self.options.reduce == "each" or number == len(pieces)
            with contextlib.nullcontext() if syncs else self.without_sync():
                value = self.value(piece).double() * share
                value.backward()
            with self.tap.aside():
                total += full_tensor(value.detach()).item()
        return total

    def mean(self, value: float) -> dict[str, Tensor | None]:
        return scalar(sum(from_each_rank(self.mesh, "the loss", value)) / self.mesh.size)


def full_tensor(x: Any) -> Any:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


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
