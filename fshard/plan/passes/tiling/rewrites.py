"""Puts operations that have no rule for rows in terms of others that do, with the same results."""

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.cost_model import with_workspace
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.aten_ops import calling, named_arguments, viewing
from fshard.plan.ir.graph import Op, Program, Target, Value
from fshard.plan.passes.tiling import rules
from fshard.plan.passes.tiling.rules import kind
from fshard.plan.passes.tiling.writes import WithoutWrites
from fshard.utils.tensors import summable

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)
"""torch's numbers for a loss's reductions."""


def rewritten(program: Program, only: Container[int] | None = None) -> tuple[Program, list[int]]:
    """The program with all its operations rewritten, or `only` those at some positions.

    Also the position that each of its operations comes from.
    """
    flow, gated = Flow(program), branches.cases(program.ops)
    pure, ops, origins = WithoutWrites(program.ops, flow, only), list[Op](), list[int]()
    for i, original in enumerate(program.ops):
        wanted = only is None or i in only or kind(original).startswith("new_")
        branched = any(v in gated for v in original.reads)
        for op in pure.rewritten(i):
            can = wanted and op.aten and op.reads and not (branched or op.writes or op.impure)
            ops += (_in_other_terms(op, program.ops, flow) if can else None) or [op]
        origins += [i] * (len(ops) - len(origins))
    return program.running(ops), origins


def _in_other_terms(op: Op, ops: Sequence[Op], flow: Flow) -> list[Op] | None:
    name = kind(op)
    if name.startswith("new_") and name.removeprefix("new_") in rules.FACTORIES:
        return _factory(op)
    if name in ("nll_loss_forward", "nll_loss_backward"):
        return _nll_loss(op)
    if name.removesuffix("_backward") in rules.ELEMENTWISE_LOSSES:
        return _unreduced_loss(op)
    if name in ("index", "index_put"):
        return _one_for_each_row(op, ops, flow)
    if name == "bmm":
        return _shared_factor(op)
    return _last_dim_first(op) if name in _REGROUPED else None


class _Writer:
    """Collects what stands in for one operation."""

    def __init__(self, like: Op) -> None:
        self._like, self.ops = like, list[Op]()

    def call(self, out: Value, target: Target, /, *args: Any, **kwargs: Any) -> Value:
        self.ops.append(calling(self._like, target, args, out, **kwargs))
        return out

    def view(self, out: Value, target: Target, *args: Any) -> Value:
        self.ops.append(viewing(self._like, target, args, out))
        return out

    def cast(self, x: Value, dtype: torch.dtype | None) -> Value:
        if x.dtype == dtype:
            return x
        return self.call(_like(x, x.shape, dtype), aten._to_copy.default, x, dtype=dtype)

    def column(self, x: Value) -> Value:
        out = dataclasses.replace(x, shape=(*x.shape, 1), stride=(*x.stride, 1))
        return self.view(out, aten.unsqueeze.default, x, -1)


def _like(value: Value, shape: Sequence[int], dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or value.dtype
    assert dtype is not None
    dense = Value.dense(shape, dtype, value.device)
    return dataclasses.replace(dense, symbolic=value.symbolic and bool(shape))


def _factory(op: Op) -> list[Op]:
    """`x.new_zeros(size)` need not wait for `x`."""
    (out,), name = op.outs, kind(op).removeprefix("new_")
    target = aten.empty.memory_format if name == "empty" else getattr(aten, name).default
    options = named_arguments(op) | {"dtype": out.dtype, "device": out.device}
    del options["self"]
    return [calling(op, target, (), out, **options)]


# Losses and reductions: first within each row, and then over the rows.


def _nll_loss(op: Op) -> list[Op] | None:
    """A gather or its backward. A mean's divisor comes from the labels, and so is known early."""
    args, new = named_arguments(op), _Writer(op)
    scores, labels, reduction = args["self"], args["target"], args["reduction"]
    if len(scores.shape) != 2:
        return None
    dtype, shape = summable(scores.dtype), (*labels.shape, 1)
    classes, ignored, factors = (_like(labels, shape, x) for x in (torch.long, torch.bool, dtype))
    total, each = _like(factors, ()), factors.twin()
    cotangent = args.get("grad_output")
    divides = reduction == _MEAN and cotangent is not None
    options = [labels, args["weight"], args["ignore_index"], divides, dtype]
    prepare = calling(op, _label_columns, options)
    assert prepare.call is not None
    call = prepare.call._replace(unpack="{}, {}, {}, {}")
    new.ops.append(prepare._replace(outs=(classes, ignored, factors, total), call=call))

    def weighted(x: Value) -> Value:
        product = new.call(factors.twin(), aten.mul.Tensor, x, factors)
        return new.call(each, aten.masked_fill.Scalar, product, ignored, 0)

    if cotangent is not None:
        (out,) = op.outs
        source = new.cast(
            weighted(new.column(cotangent) if cotangent.shape else cotangent), out.dtype
        )
        size = [new.call(Value(), Tensor.size, labels, 0) if out.symbolic else out.shape[0]]
        where = {"dtype": out.dtype, "device": out.device}
        zeros = new.call(out.twin(), aten.zeros.default, [*size, out.shape[1]], **where)
        new.call(out, aten.scatter_add.default, zeros, 1, classes, source)
        return new.ops
    loss, total_weight = op.outs
    weighted(new.call(_like(factors, shape, scores.dtype), aten.gather.default, scores, 1, classes))
    new.call(total_weight, aten._to_copy.default, total, dtype=total_weight.dtype)
    if reduction == _NONE:
        new.view(loss, aten.squeeze.dim, new.cast(each, loss.dtype), 1)
    else:
        new.call(loss, _total, each, total if reduction == _MEAN else 1, loss.dtype)
    return new.ops


@with_workspace(lambda op: 32 * op.reads[0].shape[0])
def _label_columns(
    labels: Tensor, of_classes: Tensor | None, ignore_index: int, mean: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each row: its class, whether it is ignored, and the factor of its log-probability.

    Also the sum of the rows' weights.
    """
    classes = labels.long()[:, None].contiguous()  # In a narrow dtype, `ignore_index` would wrap.
    ignored = classes == ignore_index
    classes = classes.masked_fill(ignored, 0)
    weights = ~ignored if of_classes is None else of_classes[classes].masked_fill(ignored, 0)
    weights = weights.to(dtype)
    total = weights.sum()
    return classes, ignored, -weights / total if mean else -weights, total


def _total(x: Tensor, divisor: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (x.sum() / divisor).to(dtype)


def _unreduced_loss(op: Op) -> list[Op] | None:
    """`mse_loss` and its kin for each element, and then their sum or mean."""
    assert op.aten is not None
    (out,), args, new = op.outs, named_arguments(op), _Writer(op)
    reduction, x = args.get("reduction", _MEAN), args["self"]
    alike = isinstance(x, Value) and getattr(args["target"], "shape", None) == x.shape
    if reduction == _NONE or not alike:
        return None
    args["reduction"] = _NONE
    if "grad_output" not in args:
        each = new.call(_like(x, x.shape, out.dtype), op.aten, **args)
        reduce = calling(
            op, aten.mean.default if reduction == _MEAN else aten.sum.default, [each], out
        )
        return [*new.ops, *(_last_dim_first(reduce) or [reduce])]
    if reduction == _MEAN:
        if x.symbolic or x.dtype == torch.float16:  # The share of one element would underflow.
            return None
        cotangent = args["grad_output"]
        args["grad_output"] = new.call(
            cotangent.twin(), aten.div.Tensor, cotangent, math.prod(x.shape)
        )
    new.call(out, op.aten, **args)
    return new.ops


_REGROUPED = {
    "sum": aten.sum.dim_IntList,
    "mean": aten.mean.dim,
    "linalg_vector_norm": aten.linalg_vector_norm.default,
    **dict.fromkeys(("max", "amax"), aten.amax.default),
    **dict.fromkeys(("min", "amin"), aten.amin.default),
    "any": aten.any.dims,
    "all": aten.all.dims,
}
"""Reductions that can be done in two steps, and the overload that takes a list of dims."""


def _last_dim_first(op: Op) -> list[Op] | None:
    """A reduction over the last dim and others, such as a sum over each sequence, in two steps."""
    (x, *others), (out, *indices), args = op.reads, op.outs, named_arguments(op)
    dims, last = sorted(rules.worked_dims(op) or ()), len(x.shape) - 1
    if others or indices or dims[-1:] != [last] or all(x.shape[dim] < 2 for dim in dims[:-1]):
        return None
    assert x.dtype is not None and out.dtype is not None
    if args.get("ord") == 0 or x.dtype.is_complex or len(out.shape) > last + 1:
        return None
    new, target, dtype = _Writer(op), _REGROUPED[kind(op)], out.dtype
    options = {"ord": args["ord"]} if "ord" in args else {}
    if kind(op) in (*rules.SUMS, "linalg_vector_norm"):
        options["dtype"] = dtype = summable(dtype) if dtype.is_floating_point else dtype
    each = _like(x, (*x.shape[:-1], 1), dtype)
    new.call(each, target, x, dim=[last], keepdim=True, **options)
    total = out if dtype == out.dtype else dataclasses.replace(out, dtype=dtype)
    new.call(total, target, each, dim=dims, keepdim=args.get("keepdim", False), **options)
    if total is not out:
        new.call(out, aten._to_copy.default, total, dtype=out.dtype)
    return new.ops


def _one_for_each_row(op: Op, ops: Sequence[Op], flow: Flow) -> list[Op] | None:
    """`x[torch.arange(len(x)), labels]` as a gather, and its backward."""
    (out,), args, new = op.outs, named_arguments(op), _Writer(op)
    x, indices = args["self"], args["indices"]
    if len(x.shape) != 2 or [v and v.shape for v in indices] != [x.shape[:1]] * 2:
        return None
    numbers, labels = indices
    counts = numbers in flow.made and ops[flow.made[numbers]].target is aten.arange.default
    is_index = labels.dtype in (torch.int32, torch.int64) and labels.device == x.device
    if not counts or flow.is_written(numbers) or not is_index:
        return None
    classes = new.call(_like(labels, (*labels.shape, 1), torch.long), _wrapped, labels, x.shape[1])
    if kind(op) == "index":
        picked = new.call(_like(out, classes.shape), aten.gather.default, x, 1, classes)
        new.view(out, aten.squeeze.dim, picked, 1)
    elif args.get("accumulate") and args["values"].shape == labels.shape:
        new.call(out, aten.scatter_add.default, x, 1, classes, new.column(args["values"]))
    else:
        return None
    return new.ops


def _wrapped(labels: Tensor, width: int) -> Tensor:
    """An index may count from the end, but not that of a gather."""
    return torch.where(labels < 0, labels.long() + width, labels)[:, None].contiguous()


def _shared_factor(op: Op) -> list[Op] | None:
    """torch multiplies a strided batch by a frozen weight as a `bmm` with the weight expanded."""
    (left, right), new = op.reads, _Writer(op)
    if right.stride[0] != 0 or op.target is not aten.bmm.default:
        return None
    weight = Value(right.shape[1:], right.stride[1:], right.dtype, right.device)
    new.call(op.outs[0], aten.matmul.default, left, new.view(weight, aten.select.int, right, 0, 0))
    return new.ops
