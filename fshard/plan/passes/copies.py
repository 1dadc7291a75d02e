"""Removes the copies and fills that autograd's formulas make, and that the whole step shows idle.

Each rule takes an operation, and gives what stands in its place or `None`.
"""

from collections.abc import Callable, Sequence

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.aten_ops import arguments, calling, viewing, writing
from fshard.plan.ir.graph import Op, Program, Value
from fshard.plan.passes.simplify import drop_unread

aten = torch.ops.aten

_FILLS = {aten.ones_like.default: 1, aten.zeros_like.default: 0, aten.empty_like.default: None}
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_BY_ONE = (aten.pow.Tensor_Scalar, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor)


class _Context:
    """What the rules ask about the operands of the operation `at` a position."""

    def __init__(self, program: Program) -> None:
        self.ops, self.flow, self.at = program.ops, Flow(program), 0

    def maker(self, value: Value, *targets: object) -> Op | None:
        """The operation that made `value`, if it has one of `targets` and could run here too."""
        made = self.flow.made.get(value)
        if made is None or self.ops[made].target not in targets or self.flow.is_written(value):
            return None
        return self.ops[made] if self.flow.ready(self.ops[made], self.at) <= made else None

    def can_share(self, source: Value, out: Value) -> bool:
        """Whether nothing could tell if `out` were `source` itself, and not a copy."""
        changes = self.flow.is_written(out) or self.flow.is_written(source, self.at)
        private = self.flow.last_use(out) < len(self.ops) - 1
        return source.meta == out.meta and private and not changes


_Rule = Callable[[Op, _Context], list[Op] | None]


def eliminate_copies(program: Program) -> Program:
    """Applies the rules below. Here the program is `sin(x ** 1 + zeros_like(x))`.

    before: pow zeros_like add sin
    after:  alias alias sin
    """
    # The last writes in place, so it must see which values the others have made share memory.
    for rules in ((_filled, _by_one, _plus_zeros, _halves), (_tied_embedding,)):
        program = _applied(rules, program)
    return drop_unread(
        program, *_ZEROS, aten.slice_backward.default, aten.embedding_dense_backward.default
    )


def _applied(rules: Sequence[_Rule], program: Program) -> Program:
    context, gated, ops = _Context(program), branches.cases(program.ops), list[Op]()
    for context.at, op in enumerate(program.ops):
        # What stood in for an operation of a branch might not be skipped with it.
        plain = op.aten and len(op.outs) == 1 and op.outs[0] not in gated
        ops += next(filter(None, (rule(op, context) for rule in rules if plain)), [op])
    return program.running(ops)


def _filled(op: Op, _: _Context) -> list[Op] | None:
    """`ones_like(x)` need not wait for `x`, nor keep it."""
    (out,) = op.outs
    if op.target not in _FILLS or out.symbolic or op.reads[0].offload or out.offload:
        return None
    options = {"dtype": out.dtype, "device": out.device}
    made = calling(op, aten.empty_strided.default, [out.shape, out.stride], out, **options)
    fill = _FILLS[op.target]
    if fill is None:
        return [made]
    return None if out.shape else [calling(op, aten.full.default, [(), fill], out, **options)]


def _by_one(op: Op, context: _Context) -> list[Op] | None:
    """`x ** 1`, as in the backward of a square, and `x * 1`."""
    idle = op.target in _BY_ONE and arguments(op) == [op.reads[0], 1]
    if not idle or not context.can_share(op.reads[0], op.outs[0]):
        return None
    return [viewing(op, aten.alias.default, op.reads, op.outs[0])]


def _terms(op: Op) -> list[tuple[Value, Value]]:
    """The operands of a plain sum of two tensors like its result, in both orders."""
    plain = op.target is aten.add.Tensor and len(op.reads) == 2 and op.call and not op.call.kwargs
    if (
        not plain
        or len({(v.shape, v.dtype, v.device, v.symbolic) for v in (*op.reads, *op.outs)}) > 1
    ):
        return []
    return [(op.reads[0], op.reads[1]), (op.reads[1], op.reads[0])]


def _plus_zeros(op: Op, context: _Context) -> list[Op] | None:
    for x, zeros in _terms(op):
        if context.maker(zeros, *_ZEROS) and context.can_share(x, op.outs[0]):
            return [viewing(op, aten.alias.default, [x], op.outs[0])]
    return None


def _halves(op: Op, context: _Context) -> list[Op] | None:
    """The gradients of two slices that make up a tensor, as in rotary embeddings, side by side."""
    for terms in _terms(op):
        first, second = (context.maker(v, aten.slice_backward.default) for v in terms)
        if first is None or second is None:
            return None
        (a, shape, dim, *span), (b, _, other_dim, *other) = arguments(first), arguments(second)
        size, cut = shape[dim], a.shape[dim]
        fixed = all(isinstance(n, int) for n in (size, *span, *other)) and dim == other_dim
        if not fixed:
            return None
        taken = [range(size)[slice(*s)] for s in (span, other)]
        if taken == [range(cut), range(cut, size)] and op.outs[0].stride == terms[0].stride:
            return [calling(op, aten.cat.default, [[a, b], dim], op.outs[0])]
    return None


def _tied_embedding(op: Op, context: _Context) -> list[Op] | None:
    """An embedding's few rows are added to its head's gradient in place, with no table of zeros."""
    for total, table in _terms(op):
        maker = context.maker(table, aten.embedding_dense_backward.default)
        if maker is None or total.dtype is None or total.dtype.itemsize < 4:
            continue  # The kernel sums narrow rows in float32.
        rows, indices, _, padding, by_frequency = arguments(maker)
        flow, root = context.flow, context.flow.root(total)
        spent = root in flow.made and flow.last_use(total) == context.at
        if spent and not by_frequency and root.meta == total.meta == op.outs[0].meta:
            add = writing(op, _add_rows, [total, rows, indices, padding])
            return [add, viewing(op, aten.alias.default, [total], op.outs[0])]
    return None


def _add_rows(table: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor, padding: int) -> None:
    indices, rows = indices.reshape(-1), rows.reshape(-1, table.shape[1])
    if padding >= 0:
        rows = rows.masked_fill((indices == padding)[:, None], 0)
    # Each is the deterministic one on its device.
    if table.is_cpu:
        table.index_add_(0, indices, rows)
    else:
        table.index_put_((indices,), rows, accumulate=True)
