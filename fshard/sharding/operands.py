"""The operand of a plain collective: a tree, whose leaves become tensors on the device."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.sharding import pytree
from fshard.sharding.autograd import apply_plain_each
from fshard.sharding.marks import mark_by_hand
from fshard.sharding.primitives import CollectiveOp
from fshard.sharding.pytree import Structure
from fshard.utils.errors import FshardError, leaf

T = TypeVar("T")

around_collectives: ContextVar[Callable[..., list[Tensor]] | None]
around_collectives = ContextVar("fshard.around_collectives", default=None)
"""Set within the function of `tree.map`, whose mode sees calls of torch but not ours. It is called
in place of each collective, with the mesh, the ops, the operands and a function that runs them."""


class OperandTree(NamedTuple, Generic[T]):
    mesh: Mesh
    structure: Structure
    paths: list[str]

    def run(
        self,
        op: CollectiveOp | Sequence[CollectiveOp],
        xs: Sequence[Tensor],
        dims: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """Applies one collective, or each leaf's own. `dims` are those to split or to join."""
        ops = [op] * len(xs) if isinstance(op, CollectiveOp) else op
        if (around := around_collectives.get()) is not None:
            return around(self.mesh, ops, xs, lambda: self._run(ops, xs, dims))
        return self._run(ops, xs, dims)

    def _run(
        self, ops: Sequence[CollectiveOp], xs: Sequence[Tensor], dims: Sequence[int] | None
    ) -> list[Tensor]:
        for op, x in zip(ops, xs, strict=True):
            if not op.maximum:
                mark_by_hand(x, self.mesh, mean=op.mean)
        results = list(xs)
        for chosen in dict.fromkeys(ops):
            places = [i for i, own in enumerate(ops) if own == chosen]
            layouts = [
                plain_layout(self.mesh, dims[i] if dims else None, self.paths[i]) for i in places
            ]
            ys = apply_plain_each(chosen, layouts, [xs[i] for i in places])
            for i, y in zip(places, ys, strict=True):
                results[i] = y
        return results

    def unflatten(self, leaves: Iterable[Tensor]) -> T:
        return cast(T, self.structure.unflatten(leaves))


def operands(name: str, tree: T, mesh: Mesh) -> tuple[OperandTree[T], list[Tensor]]:
    """Takes apart what the collective called `name` was given."""
    check_mesh(name, mesh)
    if tree is None:
        raise FshardError(f"{name} takes a plain tensor, not None.")
    leaves, structure = pytree.flatten(tree)
    paths = pytree.paths(structure)
    xs = [_tensor(name, path, x, mesh) for path, x in zip(paths, leaves, strict=True)]
    return OperandTree(mesh, structure, paths), xs


def plain_layout(mesh: Mesh, dim: int | None, path: str = "") -> Layout:
    placements = () if dim is None else tuple((axis, dim) for axis, _ in mesh.axes)
    return Layout(mesh, placements, None, path=path)


def check_mesh(name: str, mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise FshardError(f'{name} takes a mesh, not {mesh!r}. For one axis, pass mesh["shard"].')


def _tensor(name: str, path: str, x: object, mesh: Mesh) -> Tensor:
    if isinstance(x, bool | int | float):
        dtype = torch.float64 if isinstance(x, float) else None
        return torch.tensor(x, dtype=dtype, device=mesh.device)
    if isinstance(x, torch.SymInt | torch.SymFloat):  # A dynamic size.
        dtype = torch.int64 if isinstance(x, torch.SymInt) else torch.float64
        return torch.full((), cast(float, x), dtype=dtype, device=mesh.device)
    if not isinstance(x, Tensor):
        where = f" for {leaf(path)}" if path else ""
        raise FshardError(
            f"{name} takes a plain tensor, not a {type(x).__name__}{where}. Pass tensors or "
            "numbers, and the `.local` of a Sharded."
        )
    return x.to(mesh.device)
