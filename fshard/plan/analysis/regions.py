"""The regions of a program: the runs of operations that Inductor gets under `compile=True`.

Left out are collectives, large products, draws (Inductor would draw other numbers), branches, and
operators whose results' sizes depend on data, or that write more than their schema says.
"""

import itertools

import torch

from fshard.plan.analysis.cost_model import flops
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Op, Program

aten = torch.ops.aten

_LARGE = 2**28
"""A product of so many FLOP is left out, since a region frees none of its inputs until it ends."""


def regions(program: Program) -> list[range]:
    """The positions of each region."""
    is_gated = branches.cases(program.ops).__contains__
    marks = [_is_fusible(op) and branches.condition(op, is_gated) is None for op in program.ops]
    runs = itertools.groupby(range(len(marks)), marks.__getitem__)
    return [range(run[0], run[-1] + 1) for run in (list(group) for mark, group in runs if mark)]


def _is_fusible(op: Op) -> bool:
    if op.target is FREE:
        return True
    if not op.aten or op.impure or flops(op) >= _LARGE:
        return False
    if op.target is aten.embedding_dense_backward.default:
        return False  # Inductor would fill and cast a second table, in float32.
    unknown = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.aten.tags}
    if op.target is aten.index.Tensor and all(v.dtype != torch.bool for v in op.reads):
        unknown = set()
    hidden = "batch_norm" in op.aten.__name__ or "rnn" in op.aten.__name__
    return not (unknown or hidden or op.is_random)
