"""Where a program's values are made, read and written."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fshard.plan.analysis.cost_model import flops
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Op, Program, Value, Wait


class Flow:
    """An index of one program. Positions are those of its operations."""

    def __init__(self, program: Program) -> None:
        self.made: dict[Value, int] = {}
        self.readers: dict[Value, list[int]] = defaultdict(list)
        self._roots: dict[Value, Value] = {}
        self._writes: dict[Value, list[int]] = {}
        self._last_use: dict[Value, int] = {}
        roots = self._roots
        for i, op in enumerate(program.ops):
            for value in op.reads:
                self.readers[value].append(i)
                self._last_use[roots.get(value, value)] = i
            for place in op.writes:
                self._writes.setdefault(self.root(op.reads[place]), []).append(i)
            for value in op.outs:
                self.made[value] = i
                if op.base is not None:
                    roots[value] = self.root(op.reads[op.base])

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def is_written(self, value: Value, after: int = -1) -> bool:
        """Whether the storage of `value` changes in place, past position `after`."""
        writes = self._writes.get(self.root(value))
        return writes is not None and writes[-1] > after

    def last_use(self, value: Value) -> int:
        """The last position that reads any view of the storage of `value`; -1 if none does."""
        return self._last_use.get(self.root(value), -1)

    def ready(self, op: Op, at: int) -> int:
        """The first position at which `op`, now `at` that one, would read the same data."""
        latest = -1
        for value in op.reads:
            writes = self._writes.get(self.root(value), ())
            earlier = bisect.bisect_left(writes, at)
            latest = max(latest, self.made.get(value, -1), writes[earlier - 1] if earlier else -1)
        return latest + 1

    def deadline(self, op: Op, at: int) -> int | None:
        """The first position past `at` that needs the results of `op` or changes what it reads."""
        found = [self.readers[value][0] for value in op.outs if self.readers[value]]
        for value in op.reads:
            writes = self._writes.get(self.root(value), ())
            found += writes[bisect.bisect_right(writes, at) :][:1]
        return min(found, default=None)


class Copy(NamedTuple):
    """One gather of a weight."""

    start: int
    wait: int
    value: Value


def weight_copies(ops: Sequence[Op], flow: Flow) -> dict[Value, list[Copy]]:
    """For each gathered or fetched weight, all the gathers that give the same, in order."""
    names: dict[Value, object] = {}
    found: dict[object, list[Copy]] = defaultdict(list)
    for i, op in enumerate(ops):
        if (
            not isinstance(op.target, Wait)
            or op.comm.is_explicit
            or op.kind not in ("all_gather", "fetch")
        ):
            continue
        for shard, layout, out in zip(op.reads[1:], op.comm.layouts, op.outs, strict=True):
            if not flow.is_written(out):
                contents = names.get(shard) or (shard, flow.ready(Op(op.target, (shard,)), i))
                names[out] = op.comm.bucket_key, layout, contents
                found[names[out]].append(Copy(flow.made[op.reads[0]], i, out))
    return {
        copy.value: sorted(copies, key=lambda c: c.start)
        for copies in found.values()
        for copy in copies
    }


# The regions of a program: the runs of operations that Inductor gets under `compile=True`.
#
# Left out are collectives, large products, draws (Inductor would draw other numbers), branches, and
# operators whose results' sizes depend on data, or that write more than their schema says.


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
    if not op.aten or op.target is aten.addmm.dtype_out or op.impure or flops(op) >= _LARGE:
        return False
    if op.target is aten.embedding_dense_backward.default:
        return False  # Inductor would fill and cast a second table, in float32.
    unknown = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.aten.tags}
    if op.target is aten.index.Tensor and all(v.dtype != torch.bool for v in op.reads):
        unknown = set()
    hidden = "batch_norm" in op.aten.__name__ or "rnn" in op.aten.__name__
    return not (unknown or hidden or op.is_random)
