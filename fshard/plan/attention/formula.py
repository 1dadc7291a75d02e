"""A mask as elementwise operators on a few tensors, so that any part of it can be computed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Leaf:
    """Stands for one of the formula's tensors.

    That is a scalar or has the dims (batch, heads, queries, keys), of which any may be broadcast.
    Most are vectors, which vary with the query or with the key but not with both.
    """

    place: int


@dataclass(frozen=True)
class Apply:
    """An elementwise operator of torch. Each of `args` is a formula or a constant."""

    operator: Any
    args: tuple[Any, ...]
    dtype: torch.dtype
    kwargs: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return str(self.operator.__name__)

    @property
    def operands(self) -> list["Formula"]:
        return [x for x in self.args if isinstance(x, Leaf | Apply)]


Formula = Leaf | Apply


def evaluate(formula: Formula, given: Mapping[Formula, Tensor]) -> Tensor:
    """`given` has the values of the leaves, or of larger parts."""
    if isinstance(formula, Leaf) or formula in given:
        return given[formula]
    args = [evaluate(x, given) if isinstance(x, Leaf | Apply) else x for x in formula.args]
    if formula.name.endswith("_"):  # It writes to its first operand.
        args[0] = torch.broadcast_tensors(*filter(torch.is_tensor, args))[0].clone()
    result: Tensor = formula.operator(*args, **dict(formula.kwargs))
    return result


def rectangle(formula: Formula, leaves: Sequence[Tensor], queries: slice, keys: slice) -> Tensor:
    """The part of the mask for these queries and keys, with four dims."""

    def part(x: Tensor) -> Tensor:
        if x.ndim and x.shape[2] > 1:
            x = x[:, :, queries]
        return x[..., keys] if x.ndim and x.shape[3] > 1 else x

    mask = evaluate(formula, {Leaf(i): part(x) for i, x in enumerate(leaves)})
    return mask.expand(*mask.shape[:2], queries.stop - queries.start, keys.stop - keys.start)


def leaves_of(formula: Formula) -> Iterator[Leaf]:
    if isinstance(formula, Leaf):
        yield formula
    else:
        for operand in formula.operands:
            yield from leaves_of(operand)


def dtype_of(formula: Formula, leaves: Sequence[Tensor]) -> torch.dtype:
    return leaves[formula.place].dtype if isinstance(formula, Leaf) else formula.dtype


def is_matrix(shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape varies with both the query and the key."""
    return len(shape) > 1 and shape[-2] != 1 and shape[-1] != 1


def bytes_per_entry(formula: Formula) -> int:
    """The most that `evaluate` holds at once, for each entry of its result."""
    if isinstance(formula, Leaf):
        return 0
    held = most = 0
    for operand in formula.operands:
        most = max(most, held + bytes_per_entry(operand))
        held += operand.dtype.itemsize if isinstance(operand, Apply) else 0
    return max(most, held + formula.dtype.itemsize)
