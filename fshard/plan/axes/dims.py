"""Where an operator takes the dim of which each rank has only its own part."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fshard.plan.ir.aten_ops import named_arguments
from fshard.plan.ir.graph import Op
from fshard.plan.passes.tiling.rules import RESHAPES, SPLITS, dim_names, kind

PRODUCTS = {
    "mm": "ik kj ij",
    "addmm": "ij ik kj ij",
    "bmm": "bik bkj bij",
    "baddbmm": "bij bik bkj bij",
    "mv": "ik k i",
    "addmv": "i ik k i",
    "dot": "k k ",
    "convolution": "ik jk j ij",
}
"""The dims of each operand and of the result, as einsum names them."""


class Split(NamedTuple):
    """If `dim` was flattened from several, the rank's part covers only the last `extent` of it."""

    dim: int
    extent: int


class Course(NamedTuple):
    results: Sequence[Split | None]
    spanning: frozenset[int]
    """The operands that have the split dim too. The others are broadcast over it."""
    crosses: bool = False
    """Whether the operator works along the split dim, as a sum or a softmax over it does."""


def follow(op: Op, place: int, split: Split, *, is_weight: bool) -> Course | None:
    """What becomes of the split dim of the operand at `place`, if we know."""
    name, source = kind(op), op.reads[place]
    if name in RESHAPES:
        return Course([_reshaped(op, split, is_weight)], frozenset([place]))
    names = _names(op)
    if names is None or [len(v.shape) for v in (*op.reads, *op.outs)] != list(map(len, names)):
        return None
    label, of_results = names[place][split.dim], names[len(op.reads) :]
    if label is None and name in SPLITS:
        # A slice of a weight may be a whole expert or layer, and so no part of anything.
        sizes = [v.shape[split.dim] if len(v.shape) == len(source.shape) else 1 for v in op.outs]
        keeps = split.extent == source.shape[split.dim] and not is_weight
        parts = [Split(split.dim, n) if keeps and n > 1 else None for n in sizes]
        return Course([split] if sizes == [source.shape[split.dim]] else parts, frozenset([place]))
    spanning = frozenset(
        i
        for i, (value, own) in enumerate(zip(op.reads, names, strict=False))
        if label in own and value.shape[own.index(label)] > 1 and value.stride[own.index(label)]
    )
    if label is None or label not in of_results[0]:
        return Course([None] * len(op.outs), spanning, crosses=True)
    found = [split._replace(dim=own.index(label)) if label in own else None for own in of_results]
    return Course(found, spanning)


def _names(op: Op) -> Sequence[Sequence[object]] | None:
    name, tensors = kind(op), (*op.reads, *op.outs)
    if name == "native_dropout":
        return [range(len(v.shape)) for v in tensors]
    if name not in PRODUCTS:
        return dim_names(op) if op.aten else None
    words = PRODUCTS[name].split(" ")
    if name != "convolution":
        if len(words) != len(tensors):
            return None
        # A bias may lack leading dims.
        return [word[len(word) - len(v.shape) :] for word, v in zip(words, tensors, strict=True)]
    if (args := named_arguments(op))["transposed"] or args["groups"] != 1:
        return None
    words = words if args["bias"] else [*words[:2], words[3]]
    return [[*word, *[None] * (len(v.shape) - 2)] for word, v in zip(words, tensors, strict=False)]


def _reshaped(op: Op, split: Split, is_weight: bool) -> Split | None:
    """A reshape keeps the number of elements that follow the start of the split."""
    before, after = op.reads[0].shape, op.outs[0].shape
    if before == after:
        return split
    covered = split.extent * math.prod(before[split.dim + 1 :])
    # With one head on each rank, (tokens, width) becomes (tokens, 1, width). The split is then in
    # the new dim, and to take it for the width would make attention's scores a partial sum.
    adds_heads = kind(op) != "unsqueeze" and (not is_weight or after.count(1) > before.count(1))
    for dim, size in enumerate(after):
        inner = math.prod(after[dim + 1 :])
        if size == 1 and inner == covered and adds_heads:
            return None
        if inner < covered <= inner * size and covered % inner == 0:
            return Split(dim, covered // inner)
    return None
