"""The user's own set-up as the peer: their wrapping, and perhaps their optimizer and step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.testing.batches import Observation, StepData
from fshard.testing.comm_log import ROOT, CommLog
from fshard.testing.models import Loss, named_buffers, named_modules, named_parameters
from fshard.testing.optimizer_spec import OptimizerSpec
from fshard.testing.options import Options
from fshard.testing.report import Redundancy
from fshard.testing.runners.torch_base import Named, SetupError, TorchRunner, full_tensor
from fshard.utils.errors import FshardError, listing

Wrap = Callable[[nn.Module], Any]
"""Returns the wrapped model, `(model, optimizer)` or `(model, optimizer, step)`."""


class OwnSetup(TorchRunner):
    """It may hold any mixture of FSDP2, FSDP1, DDP, DTensors, checkpointing and compilation."""

    def __init__(
        self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options, wrap: Wrap
    ) -> None:
        from torch.distributed import fsdp

        names = {id(x): name for name, x in model.named_parameters()}
        originals = list(model.parameters())  # Alive, so that no new tensor takes one's id.
        self._trained = {names[id(x)] for x in originals if x.requires_grad}
        with CommLog(mesh, {}).listening():
            model, own, self._own_step = _unpacked(wrap(model), options)
        self._fsdp1 = [x for x in model.modules() if isinstance(x, fsdp.FullyShardedDataParallel)]
        self._fsdp2 = [x for x in model.modules() if isinstance(x, fsdp.FSDPModule)]
        self._flat = [x for x in model.parameters() if isinstance(x, fsdp.FlatParameter)]
        known = {x: name or ROOT for name, x in named_modules(model).items()}
        units: list[Any] = [*self._fsdp2, *(x.module for x in self._fsdp1)]
        tap = CommLog(mesh, {_name(unit, known): unit for unit in units})
        # One kernel for many tensors cannot mix DTensors and plain ones.
        optimizer = own or options.torch_optimizer(model.parameters(), foreach=False)
        super().__init__(model, optimizer, tap, loss, mesh, options)
        self._quantities: list[str] = []
        if own is not None:
            self._groups = self._names_by_group(names)
            self.spec = OptimizerSpec.of(own, self._groups)
            own.register_step_pre_hook(self._before_update)

    def step(self, feed: StepData) -> Observation:
        if self._own_step is None:
            return super().step(feed)
        self._seen: Named | None = None
        with self.tap.listening():
            with feed.seeded(self.mesh.rank):
                value = self._own_step(feed.batch(self.mesh.rank))
            with self.tap.aside():
                params, buffers = self.state()
                value = full_tensor(value.detach()) if isinstance(value, Tensor) else value
        if self._seen is None:
            raise FshardError("its step did not call the step of the optimizer that came with it.")
        losses = {} if value is None else {"loss": self.mean(float(value))}
        seen = losses | {"gradient": self._seen, "parameter": params, "buffer": buffers}
        self._quantities = list(seen)
        return seen

    def comparable(self, other: Observation) -> Observation:
        """Of the user's step we see only what it returns, and the gradients once it has clipped."""
        if self._own_step is None:
            return other
        grads = other["gradient"]
        if self.options.clip is not None and (norm := other["gradient norm"][""]) is not None:
            scale = _clipping(norm, self.options.clip)
            grads = {name: None if x is None else x * scale for name, x in grads.items()}
        return {name: grads if name == "gradient" else other[name] for name in self._quantities}

    def redundant(self, step: int) -> Iterator[Redundancy]:
        return self.tap.redundant(step, reshard=True)  # It may, whatever the options say.

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.spec = OptimizerSpec.of(optimizer, self._groups)  # A scheduler may have changed it.
        if self._own_step is not None:
            with self.tap.aside():
                self._seen = self.gradients()

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        for unit in self._fsdp2:
            unit.set_requires_gradient_sync(False)
        with getattr(self.model, "no_sync", contextlib.nullcontext)():
            yield
        for unit in self._fsdp2:
            unit.set_requires_gradient_sync(True)

    def gradients(self) -> Named:
        if self._flat:
            found = self._unflattened(lambda x: torch.zeros_like(x) if x.grad is None else x.grad)
            return {name: x for name, x in found.items() if name in self._trained}
        with self._summoned(with_grads=True):
            params = named_parameters(self.model).items()
            return self.full({name: x.grad for name, x in params if x.requires_grad})

    def state(self) -> tuple[Named, Named]:
        with self._summoned():
            return self.full(named_parameters(self.model)), self.full(named_buffers(self.model))

    def clip(self, max_norm: float) -> Tensor:
        """By the norm of the full gradients, since torch's own cannot span two meshes."""
        with self.tap.aside():
            norm = nn.utils.get_total_norm([x for x in self.gradients().values() if x is not None])
        for x in self.model.parameters():
            if x.grad is not None:
                x.grad.mul_(_clipping(norm, max_norm))
        return norm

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
            return self.state()[0]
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


def _unpacked(made: Any, options: Options) -> tuple[Any, ...]:
    """The model, and the optimizer and the step or `None`."""
    parts = made if isinstance(made, tuple) else (made,)
    kinds: tuple[Any, ...] = nn.Module, torch.optim.Optimizer, Callable
    if not 1 <= len(parts) <= len(kinds) or not all(map(isinstance, parts, kinds)):
        raise SetupError(
            f"The peer returned {listing(type(x).__name__ for x in parts)}. Return the wrapped "
            "model, (model, optimizer) or (model, optimizer, step)."
        )
    if len(parts) > 1 and (given := sorted(options.changed().keys() & {"optimizer", "lr"})):
        raise SetupError(
            f"The peer returned an optimizer, which all sides follow. Leave out {listing(given)}."
        )
    return (*parts, None, None)[:3]
