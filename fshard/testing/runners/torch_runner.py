"""The peer's side of a comparison: a module that torch's wrappers have sharded or replicated.

It may hold any mixture of FSDP2, FSDP1, DDP, DTensors, checkpointing and compilation.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.sharding.pytree import Tree
from fshard.testing.batches import Observation, StepData, moved, scalar
from fshard.testing.comm_log import ROOT, CommLog
from fshard.testing.models import (
    Loss,
    Watch,
    evaluating,
    named_buffers,
    named_modules,
    named_parameters,
)
from fshard.testing.optimizer_spec import OptimizerSpec
from fshard.testing.options import Options
from fshard.testing.report import Redundancy
from fshard.testing.runners.setups import SetUp
from fshard.testing.sync import from_each_rank
from fshard.utils.errors import FshardError, leaf, listing

Named = dict[str, Any]


class TorchRunner:
    """Trains the model as `set_up` has wrapped it, and reads its tensors in full."""

    def __init__(
        self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options, set_up: SetUp
    ) -> None:
        from torch.distributed import fsdp

        self.loss, self.mesh, self.options = loss, mesh, options
        self.notes: list[str] = []
        names = {id(x): name for name, x in model.named_parameters()}
        originals = list(model.parameters())  # Alive, so that no new tensor takes one's id.
        self._trained = {names[id(x)] for x in originals if x.requires_grad}
        with CommLog(mesh, {}).listening():
            self._setup = set_up(model, loss, mesh, options)
        self.model = model = self._setup.model
        self._own_step, own = self._setup.step, self._setup.optimizer
        self._fsdp1 = [x for x in model.modules() if isinstance(x, fsdp.FullyShardedDataParallel)]
        self._fsdp2 = [x for x in model.modules() if isinstance(x, fsdp.FSDPModule)]
        self._flat = [x for x in model.parameters() if isinstance(x, fsdp.FlatParameter)]
        known = {x: name or ROOT for name, x in named_modules(model).items()}
        units: list[Any] = [*self._fsdp2, *(x.module for x in self._fsdp1)]
        self.log = CommLog(mesh, {_name(unit, known): unit for unit in units})
        # One kernel for many tensors cannot mix DTensors and plain ones.
        self.optimizer = own or options.torch_optimizer(model.parameters(), foreach=False)
        self._quantities: list[str] = []
        self.spec: OptimizerSpec | None = None
        """The optimizer that the other sides are to follow, if it is not that of the options."""
        if own is not None:
            self._groups = self._names_by_group(names)
            self.spec = OptimizerSpec.of(own, self._groups)
            own.register_step_pre_hook(self._before_update)

    def evaluate(self, feed: StepData) -> Observation:
        with self.log.listening(), feed.seeded(self.mesh.rank), evaluating(self.model):
            value = float(self._value(feed.batch(self.mesh.rank)))
        return {"evaluation loss": self._mean(value)}

    def watched_step(self, feed: StepData, watch: Watch) -> None:
        with watch(self.model):
            self.step(feed)

    def step(self, feed: StepData) -> Observation:
        if self._own_step is not None:
            return self._users_step(self._own_step, feed)
        batch, inputs = feed.tracked(feed.batch(self.mesh.rank))
        with self.log.listening():
            with feed.seeded(self.mesh.rank):
                value = self._backward(feed.pieces(batch), feed.shares())
            with self.log.aside():
                grads = self._gradients()
            norm = {} if self.options.clip is None else scalar(self._clip(self.options.clip))
            self.optimizer.step()
            self.optimizer.zero_grad()
            with self.log.aside():
                params, buffers = self._state()
        return {
            "loss": self._mean(value),
            "input gradient": {path: x.grad for path, x in inputs.items()},
            "gradient": grads,
            "gradient norm": norm,
            "parameter": params,
            "buffer": buffers,
        }

    def _users_step(self, step: Callable[[Tree], Any], feed: StepData) -> Observation:
        self._seen: Named | None = None
        with self.log.listening():
            with feed.seeded(self.mesh.rank):
                value = step(feed.batch(self.mesh.rank))
            with self.log.aside():
                params, buffers = self._state()
                value = full_tensor(value.detach()) if isinstance(value, Tensor) else value
        if self._seen is None:
            raise FshardError("its step did not call the step of the optimizer that came with it.")
        losses = {} if value is None else {"loss": self._mean(float(value))}
        seen = losses | {"gradient": self._seen, "parameter": params, "buffer": buffers}
        self._quantities = list(seen)
        return seen

    def comparable(self, other: Observation) -> Observation:
        """Another side's step, as a user's own is seen: with its gradients clipped already."""
        if self._own_step is None:
            return other
        grads = other["gradient"]
        if self.options.clip is not None and (norm := other["gradient norm"][""]) is not None:
            scale = _clipping(norm, self.options.clip)
            grads = {name: None if x is None else x * scale for name, x in grads.items()}
        return {name: grads if name == "gradient" else other[name] for name in self._quantities}

    def redundant(self, step: int) -> Iterator[Redundancy]:
        return self.log.redundant(step, reshard=self._setup.may_reshard)

    def _value(self, batch: Tree) -> Tensor:
        objective = self._setup.objective
        return objective(batch) if objective else self.loss(self.model, batch)

    def _backward(self, pieces: list[Tree], shares: list[float]) -> float:
        total = 0.0
        for number, (piece, share) in enumerate(zip(pieces, shares, strict=True), 1):
            syncs = self.options.reduce == "each" or number == len(pieces)
            with contextlib.nullcontext() if syncs else self._without_sync():
                value = self._value(piece).double() * share
                value.backward()
            with self.log.aside():
                total += full_tensor(value.detach()).item()
        return total

    def _mean(self, value: float) -> dict[str, Tensor | None]:
        return scalar(sum(from_each_rank(self.mesh, "the loss", value)) / self.mesh.size)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.spec = OptimizerSpec.of(optimizer, self._groups)  # A scheduler may have changed it.
        if self._own_step is not None:
            with self.log.aside():
                self._seen = self._gradients()

    @contextlib.contextmanager
    def _without_sync(self) -> Iterator[None]:
        for unit in self._fsdp2:
            unit.set_requires_gradient_sync(False)
        with getattr(self._setup.objective or self.model, "no_sync", contextlib.nullcontext)():
            yield
        for unit in self._fsdp2:
            unit.set_requires_gradient_sync(True)

    def _gradients(self) -> Named:
        """A copy of each trained parameter's full gradient, or `None`."""
        if self._flat:
            found = self._unflattened(lambda x: torch.zeros_like(x) if x.grad is None else x.grad)
            return {name: x for name, x in found.items() if name in self._trained}
        with self._summoned(with_grads=True):
            params = named_parameters(self.model).items()
            return self._full({name: x.grad for name, x in params if x.requires_grad})

    def _state(self) -> tuple[Named, Named]:
        """Copies of the full parameters, and of the buffers."""
        with self._summoned():
            return self._full(named_parameters(self.model)), self._full(named_buffers(self.model))

    def _clip(self, max_norm: float) -> Tensor:
        if self._setup.clip is not None:
            norm: Tensor = full_tensor(self._setup.clip(max_norm))
            return norm
        # torch's own clipping cannot span two meshes, so take the norm of the full gradients.
        with self.log.aside():
            norm = nn.utils.get_total_norm([x for x in self._gradients().values() if x is not None])
        for x in self.model.parameters():
            if x.grad is not None:
                x.grad.mul_(_clipping(norm, max_norm))
        return norm

    def _full(self, named: Named) -> Named:
        """Copies, with each DTensor gathered."""
        fingerprints = [(leaf(name), f"held as {type(x).__name__}") for name, x in named.items()]
        agree(self.mesh, fingerprints, "The peer's ranks have parted ways.")
        with torch.no_grad():
            found: Named = moved({k: full_tensor(x) for k, x in named.items()}, self.mesh.device)
        return found

    def _summoned(self, *, with_grads: bool = False) -> Any:
        if not self._fsdp1:
            return contextlib.nullcontext()
        return self._fsdp1[0].summon_full_params(self.model, writeback=False, with_grads=with_grads)

    def _unflattened(self, value: Callable[[Tensor], Any]) -> Named:
        """`value` of each parameter, by name. FSDP1 takes apart a flat one's weights alone."""
        params = list(self.model.parameters())
        kept = [x.detach().clone() for x in params]
        try:
            for x in params:
                x.data.copy_(value(x))
            return self._state()[0]
        finally:
            for x, weights in zip(params, kept, strict=True):
                x.data.copy_(weights)

    def _names_by_group(self, before: dict[int, str]) -> list[list[str]]:
        groups = [group["params"] for group in self.optimizer.param_groups]
        number = {id(x): i for i, group in enumerate(groups) for x in group}
        held = {id(x): name for name, x in named_parameters(self.model).items()}
        found = {name: number[key] for key, name in (before | held).items() if key in number}
        if self._flat:
            marks = self._unflattened(lambda x: torch.full_like(x, number.get(id(x), -1)))
            found |= {name: int(x.max()) for name, x in marks.items() if x.numel() and x.max() >= 0}
        if stale := [before[key] for key in number if key in before and key not in held]:
            self.notes.append(
                f"The optimizer holds {listing(stale, 3)} as they were before wrapping replaced "
                "them. Build it afterwards."
            )
        if missing := sorted(self._trained - found.keys()):
            self.notes.append(f"The optimizer leaves out {listing(missing, 3)}, so all sides do.")
        trained = [(name, i) for name, i in found.items() if name in self._trained]
        return [[name for name, i in trained if i == place] for place in range(len(groups))]


def _clipping(norm: Tensor, max_norm: float) -> float:
    return min(1, max_norm / (float(norm) + 1e-6))


def _name(unit: nn.Module, known: dict[nn.Module, str]) -> str:
    """A wrapper has the name of what it wraps."""
    return next(known[x] for x in unit.modules() if x in known)


def full_tensor(x: Any) -> Any:
    return x.full_tensor() if hasattr(x, "full_tensor") else x
