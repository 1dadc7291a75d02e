"""Splitting a batch for `accumulate`, and weighing its pieces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import Mesh, effect
from fshard.sharding import Tree, pmean, pytree
from fshard.utils import FshardError, leaf, torch_compat

Weight = Callable[[Tree], Tensor | float]


def split(batch: Tree, count: int) -> list[Tree]:
    """`count` pieces of `batch`, as even as its rows allow. Each gets all that has no rows."""
    leaves, structure = pytree.flatten(batch)
    named = zip(pytree.paths(structure), leaves, strict=True)
    lengths = {path: x.shape[0] for path, x in named if has_rows(x)}
    if not lengths:
        raise FshardError("The batch has no tensor to split. Pass it as the second argument.")
    (first, rows), *others = lengths.items()
    for path, length in others:
        if length != rows:
            raise FshardError(
                f"The batch has {rows} rows in {leaf(first)} but {length} in {leaf(path)}. "
                "Pass what should not be split as a later argument."
            )
    if rows < count:
        raise FshardError(
            f"The batch has {rows} rows in {leaf(first)}, too few for {count} microbatches. "
            "Use fewer microbatches, or a larger batch."
        )
    columns = [x.tensor_split(count) if has_rows(x) else [x] * count for x in leaves]
    return [structure.unflatten(row) for row in zip(*columns, strict=True)]


def has_rows(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def scales(pieces: Sequence[Tree], weight: Weight | None, mesh: Mesh | None) -> list[Tensor]:
    """Each piece's weight over the mean weight. Equal pieces get 1, which no dtype rounds."""
    firsts = [next(filter(has_rows, pytree.leaves(piece))) for piece in pieces]
    device = firsts[0].device if mesh is None else mesh.device
    given = [x.shape[0] for x in firsts] if weight is None else list(map(weight, pieces))
    weights = torch.stack([_scalar(w, device) for w in given])
    mean = weights.mean()
    if weight is not None:
        invalid = (~(weights >= 0) | weights.isinf()).any().to(mean.dtype)
        both = torch.stack([mean, invalid])
        mean, invalid = (both if mesh is None else pmean(both, mesh)).unbind()
        effect(_check_weights, torch_compat.layers(invalid)[-1])
    return list((weights / torch.where(mean > 0, mean, 1)).unbind())


def _scalar(weight: Any, device: torch.device) -> Tensor:
    if not isinstance(weight, Tensor):
        return torch.full((), weight, dtype=torch.float64, device=device)
    if weight.numel() != 1:
        raise FshardError(
            f"weight returned shape {tuple(weight.shape)}. Return one number per microbatch."
        )
    return weight.detach().reshape(()).to(device, torch.float64)


def _check_weights(invalid: Tensor) -> None:
    with torch_compat.no_transforms():
        if invalid.any():
            raise FshardError(
                "On some rank, a microbatch's weight is negative or not finite. "
                "Make `weight` return a count, 0 or more."
            )
