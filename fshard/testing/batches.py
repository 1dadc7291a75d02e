"""One step's batches, as every side takes them."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.core.mesh import Mesh, members
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.testing.options import Options
from fshard.testing.sync import seeded_globally
from fshard.transforms.accumulate import has_rows, split
from fshard.utils.errors import FshardError

Observation = dict[str, dict[str, Tensor | None]]
"""What a side saw in one step: full tensors, by quantity and leaf."""


@dataclass(frozen=True)
class StepData:
    """The batches of all ranks at one step."""

    step: int
    batches: list[Tree]
    mesh: Mesh
    options: Options

    def batch(self, rank: int) -> Tree:
        """A copy of that rank's batch on this device, so that no side sees another's writes."""
        return moved(self.batches[rank], self.mesh.device)

    def seeded(self, rank: int) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        first = members(self.mesh.axes, self.sharing.names, rank)[0]
        return seeded_globally(self.mesh, self.options.seed + 1 + self.step, first)

    @functools.cached_property
    def sharing(self) -> Mesh:
        """The ranks that work on one batch and draw alike, as under tensor parallelism."""

        def is_shared(axis: str) -> bool:
            lines = (members(self.mesh.axes, frozenset([axis]), r) for r in range(self.mesh.size))
            return all(
                _equal(x, self.batches[at[0]]) for x, at in zip(self.batches, lines, strict=True)
            )

        return self.mesh[tuple(filter(is_shared, self.mesh.names - {"replicate", "shard"}))]

    def shares(self) -> list[float]:
        """What each of this rank's losses is multiplied by. Only `weight` looks across ranks."""
        weights = self.weights()
        total = sum(weights[self.mesh.rank])
        if self.options.weight is not None:
            total = sum(map(sum, weights)) / self.mesh.size
        return [weight / (total or 1) for weight in weights[self.mesh.rank]]

    def pieces(self, batch: Tree) -> list[Tree]:
        count = self.options.microbatches
        return split(batch, count) if count > 1 else [batch]

    def weights(self) -> list[list[float]]:
        """What each microbatch of each rank counts for."""
        weigh = self.options.weight or rows
        found = [[float(weigh(piece)) for piece in self.pieces(batch)] for batch in self.batches]
        if not all(0 <= weight < math.inf for weights in found for weight in weights):
            raise FshardError(f"The microbatches weigh {found}. Make `weight` a count, 0 or more.")
        return found

    def tracked(self, batch: Tree) -> tuple[Tree, dict[str, Tensor]]:
        """`batch` under autograd, and the leaves that will hold its gradients."""
        inputs = {path: x.detach().requires_grad_() for path, x in self.inputs(batch).items()}
        return substituted(batch, {path: x.clone() for path, x in inputs.items()}), inputs

    def inputs(self, batch: Tree) -> dict[str, Tensor]:
        """The leaves of `batch` whose gradients are compared."""
        found = named(batch) if self.options.input_grads else {}
        return {at: x for at, x in found.items() if torch.is_tensor(x) and x.is_floating_point()}


def same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.equal(b)
    return (a == b) is True


def _equal(a: Tree, b: Tree) -> bool:
    (xs, one), (ys, other) = pytree.flatten(a), pytree.flatten(b)
    return one == other and all(map(same, xs, ys))


def named(batch: Tree) -> dict[str, Any]:
    return {f"batch.{path}".rstrip("."): x for path, x in pytree.items(batch)}


def substituted(batch: Tree, leaves: dict[str, Any]) -> Tree:
    return pytree.flatten(batch)[1].unflatten((named(batch) | leaves).values())


def moved(tree: Tree, device: torch.device | str) -> Tree:
    return pytree.map_leaves(
        lambda x: x.detach().to(device, copy=True) if isinstance(x, Tensor) else x, tree
    )


def rows(batch: Tree) -> int:
    return next((x.shape[0] for x in pytree.leaves(batch) if has_rows(x)), 1)


def scalar(value: Tensor | float) -> dict[str, Tensor | None]:
    """A quantity that has one value and no leaves."""
    return {"": torch.tensor(float(value), dtype=torch.float64)}
