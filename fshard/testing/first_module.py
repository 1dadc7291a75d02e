"""Finding the first module whose output or gradient differs from plain PyTorch's."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fshard.sharding import pytree
from fshard.testing.comm_log import ROOT
from fshard.testing.models import named_modules
from fshard.testing.report import Divergence
from fshard.testing.tolerance import ToleranceCheck
from fshard.utils import torch_compat

Key = tuple[str, int, int]
"""A module's name, the number of its call, and the place of a tensor in its output."""


class ModuleLog:
    """Each module's outputs in the order that they were made, and their gradients likewise."""

    def __init__(self) -> None:
        self.outputs: dict[Key, Tensor] = {}
        self.gradients: dict[Key, Tensor] = {}
        self._calls: Counter[str] = Counter()

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in named_modules(model).items():
                hook = functools.partial(self._after, name)
                hooks.enter_context(module.register_forward_hook(hook))
            yield

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch_compat.in_backward():  # A recomputation.
            return
        self._calls[name] += 1
        for place, x in enumerate(pytree.leaves(output)):
            if isinstance(x, Tensor) and x.is_floating_point():
                key = name, self._calls[name], place
                _keep(self.outputs, key, x)
                if x.requires_grad:
                    x.register_hook(functools.partial(_keep, self.gradients, key))


def _keep(table: dict[Key, Tensor], key: Key, x: Any) -> None:
    """Leaves out a DTensor that this rank holds only a part of."""
    if x is not None and all(at.is_replicate() for at in getattr(x, "placements", ())):
        local = x.detach().to_local() if hasattr(x, "placements") else x.detach()
        table[key] = local.clone()


def first_module(
    log: ModuleLog, plain: ModuleLog, found: Sequence[Divergence], tolerance: ToleranceCheck
) -> tuple[int, Divergence] | None:
    """Its place in the step, and the difference. `found` are the step's own divergences."""
    step, side = found[0].step, found[0].wrong
    owners = {x.leaf.rpartition(".")[0]: x for x in reversed(found) if x.quantity == "gradient"}
    tables: list[tuple[str, Mapping[Key, Tensor], Mapping[Key, Tensor]]] = [
        ("output", log.outputs, plain.outputs),
        ("output gradient", log.gradients, plain.gradients),
    ]
    points = [(*table, key) for table in tables for key in table[2]]
    for place, (quantity, seen, expected, key) in enumerate(points):
        name = key[0]
        # Under tensor parallelism a rank sees only a slice of some.
        if key in seen and seen[key].shape == expected[key].shape:
            gap = tolerance.activation_gap(seen[key], expected[key])
            if gap.matters:
                return place, Divergence(step, quantity, name or ROOT, gap.error, side, gap.detail)
        if seen is log.gradients and name in owners:
            own = owners[name]
            detail = f"for {own.leaf}, {own.detail}"
            return place, Divergence(step, "gradient", name or ROOT, own.error, side, detail)
    return None
